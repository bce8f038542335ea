"""The names under which the pipeline is stored, for code that must not import TFX."""

PIPELINE_NAME = "maskline"
STEPS = (
    "Ingest",
    "ImportExampleGen",
    "StatisticsGen",
    "SchemaGen",
    "Transform",
    "Trainer",
    "LiveModel",
    "Evaluator",
    "ExampleValidator",
    "Gate",
    "Pusher",
    "Report",
)
VERDICT_TASK = "Verdict"  # follows them on a cluster, if a rejected run is to fail
MASKS_FOLDER = "predicted-masks"  # beside the steps' folders
BEAM_STEPS = ("Ingest", "ImportExampleGen", "StatisticsGen", "Transform", "Evaluator")
