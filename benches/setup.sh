#!/usr/bin/env bash
# Install the peers and generate the data that run.py needs. Keep WORK_DIR outside the repository.
# Needs python3.11 and micromamba. Usage: setup.sh WORK_DIR
set -euo pipefail

work=${1:?usage: setup.sh WORK_DIR}
peers=$(dirname "$0")/peers
export PYTHONDONTWRITEBYTECODE=1

python3.11 -m venv "$work/paddle"
"$work/paddle/bin/pip" install --quiet paddlepaddle==2.6.2 numpy==1.26.4 setuptools
python3.11 -m venv "$work/vw"
"$work/vw/bin/pip" install --quiet vowpalwabbit==9.11.9 numpy==2.4.6
python3.11 -m venv "$work/arrow"
"$work/arrow/bin/pip" install --quiet pyarrow==27.0.0 numpy==2.4.6 onnxruntime==1.32.0 faiss-cpu==1.16.1 \
  fastapi==0.170.7 httptools==0.9.0 orjson==3.13.0 uvicorn==0.58.0 uvloop==0.24.0
[[ -d $work/torch ]] || micromamba create --quiet --yes --prefix "$work/torch" --channel conda-forge \
  python=3.13 'pytorch=2.14.1=cpu_mkl*' numpy=2.5.4 threadpoolctl
[[ -d $work/fbgemm ]] || "$work/arrow/bin/pip" install --quiet --no-deps --target "$work/fbgemm" \
  --python-version 3.13 --only-binary=:all: fbgemm-gpu-cpu==1.9.0

[[ -d $work/data ]] || "$work/torch/bin/python" "$peers/make_data.py" "$work/data" --rows 1000000
[[ -d $work/data-small ]] || "$work/torch/bin/python" "$peers/make_data.py" "$work/data-small" --rows 204800
[[ -d $work/data-large ]] || "$work/torch/bin/python" "$peers/make_data.py" "$work/data-large" --rows 10000000
[[ -d $work/data-traffic ]] || "$work/torch/bin/python" "$peers/make_traffic.py" "$work/data-traffic"
