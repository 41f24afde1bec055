"""Getting results out of the pipeline. It may import none of the other three packages."""
