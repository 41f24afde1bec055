# For nodes that have Python 3.14 and Ray, and lack shardquant's other packages. pip refuses an older Python.
# Submit from a checkout:
#   ray job submit --runtime-env runtime-env.yaml --working-dir . -- python -m pipeline quantize ...
# For GPU nodes, write "[gpu]" after the closing brace.
pip:
  packages:
    - --constraint ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/requirements.lock
    - ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}
config:
  setup_timeout_seconds: 1800
