#!/usr/bin/env bash
# Use the last commit as a stranger would: install it from a git URL and from its packaged crates,
# and depend on it from another crate. CARGO_TARGET_DIR lets the three builds share their work.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$work/target}
cd "$work"
git clone --quiet "$root" clone

trains() {
  "$1/bin/oxteam" synth "$1/demo"
  "$1/bin/oxteam" train "$1/demo/train.toml" --quiet
}

cargo install --quiet --locked --git "file://$work/clone" --root from-git oxteam
trains from-git

(cd clone && cargo package --quiet --workspace --exclude oxteam-python --exclude oxteam-command \
  --locked --no-verify --target-dir "$work/packed")
mkdir crates .cargo
echo '[patch.crates-io]' > .cargo/config.toml
for crate in packed/package/*.crate; do
  tar -xzf "$crate" -C crates
  folder=$(basename "$crate" .crate)
  echo "${folder%-*} = { path = \"crates/$folder\" }" >> .cargo/config.toml
done
cargo install --quiet --path crates/oxteam-[0-9]* --root from-crates
trains from-crates

cp -R clone/tests/install/app app
mv app/Cargo.toml.in app/Cargo.toml
(cd app && cargo run --quiet)
echo 'All three work.'
