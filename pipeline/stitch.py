"""Assemble the solved shards into a model in the work store."""

from pipeline import costs
from pipeline.plan import Plan
from pipeline.report import File
from pipeline.source import GRAPH_FILE
from pipeline.stage import Crew
from pipeline.storage import Folder
from pipeline.store import Solution, Solutions
from pipeline.tasks import StitchTask
from shards import stitching
from shards.tensors import Reader


def file_count(plan: Plan) -> int:
    return -(-plan.output_bytes // stitching.FILE_CAP)


def stitch(
    plan: Plan, weights: Folder, solutions: Solutions, solved: list[Solution], staging: Folder, crew: Crew
) -> dict[str, File]:
    """Write the data files side by side, and then the graph. `plan.quantized` is left pointing at them."""
    places = {key: tensor for solution in solved for key, tensor in solution.tensors.items()}
    origins = stitching.Origins(Reader(weights), Reader(solutions))
    layout = stitching.lay_out(plan.quantized, {name: places[key] for name, key in plan.result_keys.items()}, origins)
    tasks = [
        StitchTask(
            f"data file {index}", costs.copy_cost(sum(p.tensor.nbytes for p in pieces)), pieces, origins, staging
        )
        for index, pieces in enumerate(layout)
    ]
    written = crew.run("Stitching", tasks)
    named = [(name, pieces) for (name, _), pieces in zip(written, layout, strict=True)]
    return dict([*written, staging.write(GRAPH_FILE, [stitching.graph_content(plan.quantized, named)])])
