"""Programs of plain nodes, and what a right operator may get wrong. It knows no format."""
