"""What an audit found: its data, and that as JSON, a page and reproducers."""
