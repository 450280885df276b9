"""What a repair did: as data, as JSON and as a page."""
