"""Python imports this as it starts, under `detrain-rewrite run`. It may be any Python, with or without our package."""

import os
import sys


def _run_the_users_own() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    for entry in [entry for entry in sys.path if os.path.abspath(entry) == here]:
        sys.path.remove(entry)
        sys.path_importer_cache.pop(entry, None)
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


def _install_ours() -> None:
    try:
        from rewriter.launch.startup import install
    except (ImportError, SyntaxError) as error:
        if sys.argv[0].endswith(".py"):
            sys.stderr.write(
                f"detrain: warning: {sys.argv[0]} is neither seeded nor saved, because {sys.executable} cannot "
                f"import us ({error}); install detrain-rewrite for that Python\n"
            )
    else:
        install()


try:
    _run_the_users_own()
finally:
    _install_ours()
