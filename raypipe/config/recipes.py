"""The job files and example scripts that come with raypipe."""

import os
import re
from pathlib import Path

from raypipe.config.base import suggestion
from raypipe.errors import ConfigError

_PACKAGE = Path(__file__).parents[1]
# The wheel holds the repository's jobs/ as raypipe/recipes/.
_FOLDER = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "jobs"


def list_recipes(*suffixes: str) -> dict[str, Path]:
    """Return the recipes of these kinds by name: ".yaml" for job files, ".py" for scripts."""
    return {file.stem: file for suffix in suffixes for file in sorted(_FOLDER.glob(f"*{suffix}"))}


def find_recipe(name: str, *suffixes: str) -> Path:
    """Return the file of a recipe, or raise a `ConfigError` that suggests another name."""
    recipes = list_recipes(*suffixes)
    if name not in recipes:
        raise ConfigError(f"there is no recipe {name!r}; {suggestion(name, recipes)}")
    return recipes[name]


def find_job_file(path_or_name: str) -> Path:
    """Return the file that `--config` means: the user's own if it exists, or else a recipe."""
    path = Path(os.path.expanduser(path_or_name))
    # A folder that has a recipe's name is usually that dataset's own.
    if os.path.exists(path) and not path.is_dir():
        return path
    if path_or_name in list_recipes(".py"):
        command = f"raypipe recipes {path_or_name} > {path_or_name}.py"
        raise ConfigError(
            f"{path_or_name} is a script, and not a job file; save it with `{command}`"
        )
    if re.fullmatch(r"[\w-]{1,100}", path_or_name):
        return find_recipe(path_or_name, ".yaml")
    if path.suffix == ".yaml" and path.stem in list_recipes(".yaml"):
        raise ConfigError(f"{path_or_name}: No such file; for the recipe, give just {path.stem!r}")
    return path


def summary_of(recipe: Path) -> str:
    """Return the first sentence of a recipe's opening comment or docstring."""
    opening = re.split(r"\n#?\n", recipe.read_text("utf-8"))[0]
    words = opening.removeprefix('"""').replace("# ", "").split()
    return " ".join(words).split(". ")[0].removesuffix(".")
