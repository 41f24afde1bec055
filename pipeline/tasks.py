"""The tasks after the first wave. A task is plain data, needs no Ray, and may be run twice."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pipeline.context import Context
from pipeline.fleet import Cost
from pipeline.naming import DATA_FILE
from pipeline.report import File
from pipeline.storage import Folder
from shards import stitching


@dataclass(frozen=True)
class StitchTask:
    label: str
    cost: Cost
    pieces: Sequence[stitching.Piece]
    origins: stitching.Origins
    destination: Folder
    name: str | None  # if it is not to be named after its content
    in_wave: bool = False

    def run(self, context: Context) -> tuple[str, File]:
        def content() -> Iterator[bytes | memoryview]:
            for chunk in stitching.file_content(self.pieces, self.origins):
                context.check()
                yield chunk

        return self.destination.write(self.name or (lambda digest: DATA_FILE.format(digest[:12])), content())
