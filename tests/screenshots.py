"""Regenerates docs/images/ from real runs of the scenarios: `python -m tests.screenshots`."""

import asyncio
import os
import re
import sys
from pathlib import Path

from tests.support.dashboard import really_running, watching

ROOT = Path(__file__).resolve().parents[1]
SIZE = (124, 34)


async def save(user, name, command):
    await user.pilot.pause()
    svg = user.app.export_screenshot(title=f"tui run {command}")
    # Rich links to a web font. The picture should load nothing from elsewhere.
    svg = re.sub(r"\s*@font-face\s*{.*?}", "", svg, flags=re.DOTALL)
    assert str(ROOT) not in svg and sys.prefix not in svg, "a local path is in the picture"
    path = ROOT / "docs" / "images" / f"{name}.svg"
    path.parent.mkdir(exist_ok=True)
    path.write_text(svg, encoding="utf-8")
    print(path.relative_to(ROOT))


async def late_nan():
    with really_running("scenarios/nonfinite.py", "--fault", "late-backward") as run:
        async with watching(run, SIZE) as user:
            await user.sees("paused", panel=user.panes.header)
            await user.press("space")
            await user.sees("paused", "1 error", panel=user.panes.header)
            await user.press("5")
            await user.sees("✕", panel=user.panes.source)
            await save(user, "dashboard", "nonfinite -- --fault late-backward")


async def transformer():
    with really_running("scenarios/char_transformer.py") as run:
        async with watching(run, SIZE) as user:
            await user.sees("paused", panel=user.panes.header)
            await user.answer("g", "150")
            await user.sees("After step 150", panel=user.panes.header)
            await save(user, "parameters", "char_transformer")
            await user.answer("slash", "qkv.weight")
            await user.press("enter")
            await user.sees("histogram of weight")
            await user.press("down")
            await save(user, "inspector", "char_transformer")


async def spike():
    with really_running("scenarios/corrupt_sample.py") as run:
        async with watching(run, SIZE) as user:
            await user.sees("paused", panel=user.panes.header)
            await user.answer("g", "210")
            await user.sees("After step 210", panel=user.panes.header)
            await user.sees("sample 1337", panel=user.panes.findings)
            await user.press("9")
            await user.sees("1337", "share", panel=user.panes.tab)
            await save(user, "spike", "corrupt_sample")


if __name__ == "__main__":
    os.chdir(ROOT)
    for variable in ("NO_COLOR", "COLORFGBG"):
        os.environ.pop(variable, None)
    os.environ["OMP_NUM_THREADS"] = "1"  # small models, perhaps on a busy machine
    asyncio.run(late_nan())
    asyncio.run(transformer())
    asyncio.run(spike())
