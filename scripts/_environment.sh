# Sourced by the other scripts. Sets up .venv on top of the current Python, whose own packages
# it can see but never changes. So an installed torch is used as it is.

cd "$(dirname "${BASH_SOURCE[0]}")/.."
base_python=${PYTHON:-python3}
venv=$PWD/.venv

"$base_python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' || {
  echo "rocm_accel needs Python 3.10 or later. Set PYTHON to choose one." >&2
  exit 2
}

has_module() { "$1" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))' "$2"; }
install() { "$venv/bin/python" -m pip install --quiet --disable-pip-version-check ${pip_options:-} "$@"; }

if [ "$("$base_python" -c 'import sys; print(sys.prefix)')" != "$venv" ]; then
  # Once the base Python or its torch changes, what we installed could hide the user's own.
  origin=$("$base_python" -c 'import importlib.util as u, sys; print(sys.executable, bool(u.find_spec("torch")))')
  if [ "$(cat "$venv/origin" 2>/dev/null)" != "$origin" ]; then
    if [ -e "$venv" ] && [ ! -e "$venv/origin" ]; then
      echo "$venv was not made by this script. Activate it to use it, or move it away." >&2
      exit 2
    fi
    echo "Creating .venv" >&2
    rm -rf "$venv"
    mkdir "$venv"
    touch "$venv/origin"
    "$base_python" -m venv "$venv"
    # Unlike --system-site-packages, this also works where the base Python is a virtual environment.
    "$base_python" -c '
import site
for folder in [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages():
    print(f"import site; site.addsitedir({folder!r})")
' >"$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/zz_base_python.pth"
    echo "$origin" >"$venv/origin"
  fi
fi

if ! has_module "$venv/bin/python" torch; then
  if [ -e /dev/kfd ]; then
    echo "This machine has an AMD GPU but no torch. The default build, installed now, will use the CPU." >&2
    echo "For the GPU, install a ROCm build (https://pytorch.org/get-started/locally/) and run this again." >&2
  fi
  echo "Installing torch" >&2
  install torch==2.13.0
fi
