"""The sources of the git patches in patches/. scripts/make_patches.py reads them."""
