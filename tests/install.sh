#!/usr/bin/env bash
# Install the package outside the checkout, make that read-only, and run the tutorial there.
# Then run the quick tests and those of S3 with the same dependencies.
#
#   tests/install.sh [wheel|git] [oldest|newest] [PYTHON]
#
# "oldest" takes the least version that pyproject.toml allows of each dependency. It needs uv.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
source=${1:-wheel} versions=${2:-oldest} python=${3:-$(command -v python3)}
scratch=$(mktemp -d)
trap 'chmod -R u+w "$scratch"; rm -rf "$scratch"' EXIT
cd "$scratch"

package="bsvd-dask @ git+file://$root"
if [ "$source" = wheel ]; then
    uv build --quiet --python "$python" --out-dir dist "$root"
    package=$(echo dist/*-py3-none-any.whl)
fi

touch pins.txt
if [ "$versions" = oldest ]; then
    "$python" -c '
import sys, tomllib
project = tomllib.load(open(sys.argv[1], "rb"))["project"]
bounds = project["dependencies"] + project["optional-dependencies"]["s3"]
print("\n".join(bounds).replace(">=", "=="))' "$root/pyproject.toml" >pins.txt
fi
uv venv --quiet --python "$python" venv
install=(uv pip install --quiet --link-mode copy --python "$scratch/venv" -c "$scratch/pins.txt")
"${install[@]}" --compile-bytecode "$package"
chmod -R a-w venv

# Root may write anywhere, unless it gives that right up.
as_user=(env -u NUMBA_CACHE_DIR -u XDG_CACHE_HOME HOME="$scratch/home" PATH="$scratch/venv/bin:$PATH")
if [ "$(id -u)" = 0 ]; then
    as_user=(setpriv --bounding-set -dac_override --inh-caps -dac_override "${as_user[@]}")
fi
mkdir home job
cd job
"${as_user[@]}" python "$root/tests/snippets.py" "$root/docs/tutorial.md"
"${as_user[@]}" bsvd doctor --workers 1

test -z "$(find ../venv -name '*.nbi')"
test -n "$(find ../home -name '*.nbi')"

# The tests' own tools come only now, so that the tutorial had to do without them.
chmod -R u+w ../venv
"${install[@]}" -r "$root/pyproject.toml" --extra dev
NUMBA_CACHE_DIR=$(dirname "$(find "$scratch/home" -name 'kernels-*' -print -quit)") # compiled above
export NUMBA_CACHE_DIR PYTEST_ADDOPTS="-q -p no:cacheprovider ${PYTEST_ADDOPTS:-}"
unset BSVD_DATA
make -C "$root" --old-file .venv/dev BIN="$scratch/venv/bin" ARGS= test-quick
../venv/bin/pytest --numprocesses 2 "$root/tests/io/test_s3_writes.py" -k "not workers"
echo "Installed from $source with the $versions dependencies, and ran the tutorial and the tests."
