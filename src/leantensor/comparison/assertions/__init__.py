"""`assert_close`: walk two containers, check each pair of leaves, and word the failures."""
