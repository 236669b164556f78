"""The report in Chromium: light and dark, narrow and wide, with every row open."""

import html
import json
import re
import shutil
import subprocess

import pytest

from kforge.workflows.report import report
from made_up_runs import EXAMPLE, HOSTILE, made_up_run

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")

# The reports have no script, so a page around them measures. A frame's colour scheme is the one that its page sees.
PROBE = """
function light(colour) {
  const [r, g, b] = colour.match(/[\\d.]+/g).map(value => ((value / 255 + 0.055) / 1.055) ** 2.4);
  return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
}
function measure(frame) {
  const page = frame.contentDocument, style = node => frame.contentWindow.getComputedStyle(node);
  const all = selector => [...page.querySelectorAll(selector)];
  const behind = node => style(node).backgroundColor.startsWith("rgba") ? behind(node.parentNode)
    : light(style(node).backgroundColor);
  all("details").forEach(each => each.open = true);
  const contrasts = all("h1, dd, .badge, .caption, .notice, p a, .diff span:nth-child(-n+30)")
    .map(node => light(style(node).color) / behind(node)).map(ratio => Math.max(ratio, 1 / ratio));
  const strays = all(".chart circle, .chart text").filter(node => {
    const own = node.getBoundingClientRect(), card = node.closest("section").getBoundingClientRect();
    const outside = own.left < card.left || own.right > card.right || own.top < card.top;
    return outside && style(node).display != "none";
  });
  return {
    dark: behind(page.body) < 0.5,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    contrast: Math.min(...contrasts),
    dots: all(".chart circle").length,
    strays: strays.map(node => node.outerHTML),
    foreign: all("script, img, [onclick], [onerror]").length,
    requests: frame.contentWindow.performance.getEntriesByType("resource").length,
  };
}
onload = () => document.body.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(measure));
"""


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium: neither chromium nor google-chrome is on PATH")
def test_the_page_fits_and_can_be_read_in_a_browser(tmp_path):
    example = report(EXAMPLE, tmp_path / "example.html").read_text()
    hostile = report(made_up_run(tmp_path / "run", word=HOSTILE + "w" * 200, flops=False)).read_text()
    views = [(example, 1200, "light"), (example, 360, "dark"), (hostile, 1200, "dark"), (hostile, 360, "light")]
    frames = "".join(
        f'<iframe style="width: {width}px; color-scheme: {scheme}" srcdoc="{html.escape(page)}"></iframe>'
        for page, width, scheme in views
    )
    probe = tmp_path / "probe.html"
    probe.write_text(f'<!doctype html><meta charset="utf-8"><script>{PROBE}</script>{frames}')
    flags = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    done = subprocess.run([CHROMIUM, *flags, "--dump-dom", probe.as_uri()], capture_output=True, text=True, timeout=120)
    found = re.search(r"<body>(\[.*\])</body>", done.stdout)
    assert found, done.stderr
    for (_, width, scheme), seen in zip(views, json.loads(html.unescape(found[1])), strict=True):
        assert seen.pop("contrast") >= 4.5 and seen.pop("dots") >= 10, (width, scheme)
        assert seen == {"dark": scheme == "dark", "overflow": 0, "strays": [], "foreign": 0, "requests": 0}, width
