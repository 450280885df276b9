"""An eager run, recorded as a graph that the auditor can walk."""

from leantensor.arrays.torch_internals import require_names_of_audits

require_names_of_audits()  # every audit of a module starts from here
