"""Segment reductions: sum, average or take the extreme of groups of rows."""
