"""An eager run, recorded as a graph that the auditor can walk."""
