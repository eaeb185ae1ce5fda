"""The package as a whole: its imports, its wheel and its manual."""

import ast
import os
import re
import shutil
import subprocess
import sys
import zipfile
from dataclasses import fields

from helpers import ONE_THREAD, ROOT, TINY, flags

from wbdetr.settings.config import all_sections
from wbdetr.settings.schema import choices_of

LAYERS = {"util": 0, "settings": 1, "models": 2, "datasets": 2, "training": 2, "engine": 3, "inference": 3}
LAYERS |= {"runner": 4, "workflows": 5, "projects": 6, "commands": 7}


def test_imports_run_one_way():
    checked = 0
    for part, layer in LAYERS.items():
        for path in [*ROOT.glob(f"{part}/**/*.py"), *ROOT.glob(f"{part}.py")]:
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom) and path.parents[max(0, node.level - 1)] == ROOT and node.level:
                    for target in [node.module.split(".")[0]] if node.module else [name.name for name in node.names]:
                        assert target == part or LAYERS[target] < layer, f"{path} imports {target}"
                        checked += 1
    assert checked > 50


def test_the_wheel_adds_one_name_and_trains_outside_the_checkout(shapes, tmp_path):
    clutter = shutil.ignore_patterns(".*", "runs", "data", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, "source", ignore=clutter)
    subprocess.run([sys.executable, "-m", "build", "-wn", "-o", "dist", "source"], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name} == {"wbdetr"}
        assert {"wbdetr/config.yaml", "wbdetr/configs/quick.yaml"} <= set(wheel.namelist())
        wheel.extractall("site")
    sources = {path.relative_to(ROOT) for part in LAYERS for path in ROOT.glob(f"{part}/**/*.py")}
    assert all((tmp_path / "site/wbdetr" / path).exists() for path in sources)
    for words in (flags(cfg=TINY, data=shapes, output_dir="run"), ["--eval", *flags(resume="run", output_dir="out")]):
        subprocess.run(
            [sys.executable, "-m", "wbdetr.main", *words], env=ONE_THREAD | {"PYTHONPATH": "site"}, check=True
        )
    assert (tmp_path / "out/metrics.json").exists()


def settings_reference():
    parts = []
    for section in all_sections():
        title, _, more = section.__doc__.partition(".")
        parts += [
            f"## {title}\n",
            *([f"{more.strip()}\n"] if more else []),
            *([f"For {section.ONLY.text}.\n"] if section.ONLY else []),
            "| Setting | Default | Meaning |",
            "|---|---|---|",
        ]
        for spec in fields(section):
            default = "" if spec.default == "" else "`auto`" if spec.default is None else f"`{spec.default}`"
            choices = f" ({', '.join(choices_of(spec))})" if choices_of(spec)[1:] else ""
            only = f". For {spec.metadata['only'].text}" if spec.metadata["only"] else ""
            parts.append(f"| `{spec.name}` | {default} | {spec.metadata['help']}{choices}{only} |")
        parts.append("")
    return "\n".join(parts)


def test_the_settings_reference_is_current():
    page = ROOT / "docs/settings.md"
    introduction, marker, tables = page.read_text().partition("## Data\n")
    if os.environ.get("UPDATE_DOCS"):
        page.write_text(introduction + settings_reference())
    assert marker + tables == settings_reference(), "run this test once with UPDATE_DOCS=1"


def test_the_manuals_links_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and not [(page.name, link) for page, link in links if not (page.parent / link).exists()]


def test_the_study_trains_a_grid_and_picks_up_where_it_stopped(shapes, tmp_path):
    def study(rows):
        (tmp_path / "grid.yaml").write_text(f"cfg: {TINY}\nsteps: 3\nrows: {rows}\n")
        words = ["grid.yaml", *flags(data=shapes, output_dir="study", seeds=1, jobs=2)]
        return subprocess.run(
            [sys.executable, ROOT / "benchmarks/ablate.py", *words], env=ONE_THREAD, capture_output=True, text=True
        )

    assert "gated, seed 0" in study("{gated: {}}").stdout
    again = study("{gated: {}, plain: {backbone: t2t}}").stdout
    assert "plain, seed 0" in again and "gated, seed 0" not in again and (tmp_path / "study/plot.png").exists()
    assert [line.split()[1] for line in (tmp_path / "study/table.md").read_text().splitlines()[2:]] == [
        "gated",
        "plain",
    ]
    assert "other settings" in study("{gated: {K: 2}}").stderr


def test_a_skip_for_any_other_reason_fails(tmp_path):
    (tmp_path / "test_a.py").write_text("import pytest\npytest.importorskip('no_such_module')\n")
    (tmp_path / "test_b.py").write_text(
        "import pytest\ndef test_one(): pytest.skip('it raised')\ndef test_two(): pytest.skip('needs a download')"
    )
    command = [sys.executable, "-m", "pytest", "-q", "-p", "conftest", "--continue-on-collection-errors"]
    done = subprocess.run(command, env=ONE_THREAD | {"PYTHONPATH": str(ROOT / "tests")}, capture_output=True, text=True)
    assert done.returncode == 1 and "1 failed, 1 skipped, 1 error" in done.stdout, done.stdout
