"""Chromium, driven by Selenium. It can reach only 127.0.0.1 and local files."""

import os
import shutil
from contextlib import contextmanager

from selenium import webdriver
from serving import wait_until

CHROMIUM = shutil.which("chromium")
DRIVER = shutil.which("chromedriver")
_FLAGS = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
# The lowest WCAG contrast of any visible text with the nearest background behind it
_CONTRAST = """
const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
const linear = (c) => (c <= 10 ? c / 3294 : (c / 269 + 0.0521) ** 2.4);
const light = ([r, g, b]) => 0.05 + 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b);
const behind = (element) => {
  const [r, g, b, alpha = 1] = channels(getComputedStyle(element).backgroundColor);
  const under = alpha < 1 ? behind(element.parentElement) : [0, 0, 0];
  return [r, g, b].map((c, i) => alpha * c + (1 - alpha) * under[i]);
};
const hasText = (element) => [...element.childNodes].some((node) => node.nodeType === 3 && node.data.trim());
const shown = [...document.querySelectorAll("main *")].filter((e) => e.checkVisibility() && hasText(e));
const ratios = shown.map((e) => light(channels(getComputedStyle(e).color)) / light(behind(e)));
return Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio)));
"""


class Page:
    """The browser's current tab. Elements are named by CSS selectors."""

    def __init__(self, driver):
        self.driver = driver
        self.run = driver.execute_script

    def open(self, url, width=1200, dark=False, media="screen"):
        self.emulate(width, dark, media)
        self.driver.get(url)
        return self

    def emulate(self, width=1200, dark=False, media="screen"):
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": media, "features": [scheme]})

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        """The text, or the value, of each match that can be seen."""
        shown = "[...document.querySelectorAll(arguments[0])].filter((e) => e.checkVisibility())"
        return self.run(
            f"return {shown}.map((e) => (e.labels && e.type != 'button' ? e.value : e.textContent))", selector
        )

    def text(self, selector):
        return "".join(self.texts(selector))

    def wait_for(self, selector, text=""):
        """The text of `selector`, once it has some that holds `text`."""
        return wait_until(lambda: found if text in (found := self.text(selector)) else None)

    def fill(self, values):
        """Set each control, as typing or choosing would."""
        script = """for (const [selector, value] of arguments[0]) {
            const control = Object.assign(document.querySelector(selector), {value});
            for (const name of ["input", "change"]) control.dispatchEvent(new Event(name));
        }"""
        self.run(script, list(values.items()))

    def click(self, selector):
        self.find(selector).click()

    def check_looks(self):
        """The page fits a phone, is legible in light and dark, and prints on white. It is left as printed."""
        for media, dark in (("screen", False), ("screen", True), ("print", True)):
            self.emulate(360 if media == "screen" else 700, dark, media)
            background = self.run("return getComputedStyle(document.body).backgroundColor")
            assert (background == "rgb(255, 255, 255)") == (media == "print" or not dark)
            assert self.run(_CONTRAST) >= 4.5
            assert self.run("return document.documentElement.scrollWidth <= innerWidth")

    @contextmanager
    def other_tab(self, url):
        first = self.driver.current_window_handle
        self.driver.switch_to.new_window("tab")
        try:
            yield self.open(url)
        finally:
            self.driver.close()
            self.driver.switch_to.window(first)


@contextmanager
def started():
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [*_FLAGS.split(), "disable-sync", *(["no-sandbox"] if is_root else [])]:
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        yield Page(driver)
