"""Rewrites the tables in settings.md from the typed settings: python docs/write_settings.py"""

import re
from pathlib import Path

from elaunch.config import settings

PAGE = Path(__file__).with_name("settings.md")
TABLE = re.compile(r"(<!-- settings: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
KEYS = "|".join(re.escape(key) for key, _ in settings.fields())
# Keys, paths with a placeholder, and what Markdown would take for markup.
CODE = re.compile(rf"\S*<[\w.]+>[\w/]*|\b(?:{KEYS})\b|\*|@\w+")


def rewritten(page: str) -> str:
    return TABLE.sub(lambda match: f"{match[1]}\n{table(match[2])}\n{match[3]}", page)


def table(group: str) -> str:
    rows = [["key", "default", "takes", "meaning"], ["---"] * 4]
    for key, setting in settings.fields():
        if key.startswith(f"{group}."):
            default = settings.default_of(setting)
            # The page says once how durations and sizes are written.
            takes = re.sub(
                r",? such as (90s, 10m or 2h|512MiB or 2GiB)", "", setting.metadata["takes"]
            )
            texts = (CODE.sub(r"`\g<0>`", text) for text in (takes, setting.metadata["meaning"]))
            rows.append([f"`{key}`", f"`{default}`" if default else "none", *texts])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text("utf-8")), "utf-8")
