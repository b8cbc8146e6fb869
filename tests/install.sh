#!/usr/bin/env bash
# Install the package outside the checkout, make that read-only, and run the tutorial there.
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
requirements=("$package")
if [ "$versions" = oldest ]; then
    mapfile -t -O 1 requirements < <("$python" -c '
import sys, tomllib
project = tomllib.load(open(sys.argv[1], "rb"))["project"]
print("\n".join(project["dependencies"]).replace(">=", "=="))' "$root/pyproject.toml")
fi
uv venv --quiet --python "$python" venv
uv pip install --quiet --compile-bytecode --link-mode copy --python venv "${requirements[@]}"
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
echo "Installed from $source with the $versions dependencies, and ran the tutorial."
