"""Each setting says what it invalidates, and a model's analysis outlasts all that is made from it."""

import onnx_ir as ir
import pytest

from pipeline import Job
from pipeline.job import FIELDS, Invalidates
from pipeline.models.finding import find_model
from pipeline.models.source import open_source
from pipeline.planning.analysis import analyse
from pipeline.planning.costs import Workload
from pipeline.planning.plan import make_plan
from pipeline.storage.marker import StoredLog
from shards.spec import SolveLog
from tests.support.helpers import run

pytestmark = pytest.mark.usefixtures("short_gate")
RTN = {"method": "rtn", "max_kl": 50}


@pytest.mark.parametrize("name", FIELDS)
def test_a_setting_declares_what_it_invalidates_and_has_help(name):
    assert sum(isinstance(entry, Invalidates) for entry in FIELDS[name].metadata) == 1
    assert FIELDS[name].description.endswith((".", "]"))


@pytest.mark.parametrize(
    ("change", "is_new_job", "is_solved_again"),
    [({"threads": 1}, False, False), ({"accuracy_level": 0}, True, False), ({"zero_points": "float"}, True, True)],
)
def test_a_change_redoes_what_it_invalidates_and_no_more(model, out, change, is_new_job, is_solved_again):
    first, second = run(model, out, **RTN), run(model, out, **RTN, **change)
    assert (second.job_key != first.job_key) == is_new_job
    assert len(list(out.with_name("out.work").glob("*/solutions/*"))) == 1 + is_solved_again


@pytest.mark.parametrize("settings", [{}, {"budget_bits": 5}, {"method": "static"}, {"dtype": "fp16"}], ids=str)
def test_planning_leaves_the_analysis_as_it_was(model, settings):
    analysis = analyse(Job(model, "unused", **settings), open_source(*find_model(str(model))[:2]))
    graph, weights = ir.to_proto(analysis.view), dict(analysis.inventory.weights)
    for memory in (0, 2**50):
        make_plan(analysis, Workload(512, 512, 64), memory)
    assert (ir.to_proto(analysis.view), analysis.inventory.weights) == (graph, weights)


def test_the_markers_schema_holds_all_that_a_solve_logs():
    assert dict(StoredLog()) == vars(SolveLog())
