"""Find the optimisation levels at which a model with a faulty fusion can be run.

The whole model has to show that: below a group's level, a larger pattern around it may still fuse.
"""

from collections.abc import Iterator

from leantensor.auditor.checks.nodes import survey_nodes
from leantensor.auditor.findings import Progress, SafeLevels
from leantensor.auditor.numerics.deviation import output_error
from leantensor.auditor.numerics.envelope import QUICK, judge_outputs
from leantensor.auditor.subject import Subject
from leantensor.program.errors import BackendError

_AS_WRONG = 1.01


def check_levels(subject: Subject, faulty: set[str], progress: Progress) -> Iterator[SafeLevels]:
    """`faulty` has the levels at which groups were seen to go wrong."""
    progress("trying optimisation levels", 0, 1)
    survey, errors, is_right = survey_nodes(subject), dict[str, float](), True
    expected = {name: x for name, x in survey.expected.items() if name not in survey.doubtful}
    for level, variant in subject.levels() if expected else ():
        if level in faulty:
            break
        try:
            got = variant.run()[0]
        except BackendError:
            break
        error, outcomes = (
            output_error(got, expected),
            judge_outputs(variant, got, expected, survey.leeway, QUICK),
        )
        if any(x.status == "differs" for x in outcomes.values()):
            # What is wrong at the lowest level too is another culprit's doing.
            if errors and (is_right or not error <= _AS_WRONG * next(iter(errors.values()))):
                break
            is_right = False
        errors[level] = error
    yield SafeLevels(tuple(errors), is_right)
