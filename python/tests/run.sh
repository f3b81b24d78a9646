#!/usr/bin/env bash
# Build the wheel, install it in a new environment, and test it there. Arguments go to pytest.
# The wheel has the dev profile, so after `cargo test` only the package's own crates are compiled.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$PWD/target/python-tests

rm -rf "$work"
python3 -m venv "$work"
install() { "$work/bin/pip" install --quiet --disable-pip-version-check --no-compile "$@"; }
install 'maturin==1.17.3' 'pytest==9.2.0' 'mypy==2.5.0' 'numpy==2.4.6' 'pyarrow==27.0.0' 'pandas==3.1.2' \
  'polars==2.2.0' 'duckdb==2.0.1' 'ipykernel==7.4.0'
"$work/bin/maturin" build --locked --profile dev --manifest-path python/Cargo.toml \
  --compatibility linux --compression-method stored --out "$work/wheel"
install "$work"/wheel/*.whl
(cd "$work" && bin/stubtest --mypy-config-file "$OLDPWD/mypy.ini" oxteam._native)
"$work/bin/pytest" --quiet -p no:cacheprovider python/tests "$@"
