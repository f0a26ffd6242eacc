"""The names of the files in a stage's directory and in a run's."""

ENCODER_FILE, UNFUSED_FILE = "encoder.safetensors", "unfused.safetensors"


STATE_FILE, MAPS_FILE = "state.safetensors", "maps.safetensors"


STAGE_FILE, RUN_FILE, SPLITS_FILE, QUERIES_FILE = "stage.json", "run.json", "splits.csv", "queries.csv"
