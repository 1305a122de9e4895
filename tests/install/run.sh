#!/usr/bin/env bash
# Installs vramgov by each of the given routes into a clean environment outside the checkout, and
# uses it from there. The git route installs the last commit; the others, the working tree.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH MYPYPATH PYTHONDONTWRITEBYTECODE
[ $# -gt 0 ] || set -- wheel sdist git

"${PYTHON:-python3}" -m venv tools
tools/bin/pip install --quiet build mypy
cp "$checkout/tests/install/typed.py" .

for route in "$@"; do
  echo "== $route"
  case $route in
    wheel | sdist)
      tools/bin/python -m build "--$route" --outdir "$route" "$checkout" >build.log 2>&1 ||
        { cat build.log; exit 1; }
      source=$(echo "$route"/*)
      ;;
    git) source=git+file://$checkout@$(git -C "$checkout" rev-parse HEAD) ;;
    *) echo "The routes are wheel, sdist and git." >&2; exit 2 ;;
  esac
  tools/bin/python -m venv user
  user/bin/pip install --quiet --no-compile "$source"
  user/bin/vramgov --version
  # This needs the dry-run GPU's libraries and the sandbox's program.
  echo 'import torch; torch.empty(1 << 30, dtype=torch.uint8, device="cuda")' >job.py
  user/bin/vramgov estimate -g rtx3090 --json -- user/bin/python job.py |
    grep '"peak_allocated_bytes": 1073741824'
  tools/bin/mypy --strict --python-executable user/bin/python typed.py
  user/bin/vramgov demo
  rm -rf user
done
echo "Every route works."
