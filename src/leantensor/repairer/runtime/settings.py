"""Settings of a runtime under which the whole model is right without any edit."""

from leantensor.auditor.checks.nodes import survey_nodes
from leantensor.auditor.checks.outputs import run_whole
from leantensor.auditor.report.audit_report import AuditReport
from leantensor.backends.registry import BUILT_IN
from leantensor.backends.resolution import choose
from leantensor.backends.runner import BackendFunction
from leantensor.backends.specs import format_spec, name_in
from leantensor.graph.structure import Graph
from leantensor.repairer.trials import Trials


def settings_that_help(
    graph: Graph, report: AuditReport, backend: str | BackendFunction, trials: Trials
) -> list[str]:
    """The mildest, if there is one. Right outputs show nothing where they were right before."""
    is_visible = any(x.status == "differs" for x in report.outputs)
    if callable(backend) or name_in(backend) in BUILT_IN or not is_visible:
        return []
    choice, causes = choose(backend), {x.cause for x in report.culprits}
    allowed = choice.backend.option_values
    levels = allowed.get("optimize") if causes & {"fusion", "wiring"} else None
    settings = [("precision", "f32")] * ("precision" in causes)
    settings += [("optimize", x) for x in (levels[-2::-1] if isinstance(levels, tuple) else ())]
    for key, value in [*settings, ("threads", "1")]:
        if key in allowed and choice.options.get(key) != value and not trials.clock.has_used(0.9):
            spec = format_spec(choice.name, {**choice.options, key: value})
            with trials.on(spec) as other:
                subjects = (other.subject(graph, at, "exact") for at in range(len(other.sets)))
                runs = (run_whole(x, survey_nodes(x)) for x in subjects)
                if not any(x.is_wrong or x.far_off for x in runs):
                    return [f"Without any edit, the whole model is right on {spec}."]
    return []
