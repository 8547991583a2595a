"""Chromium, driven by Selenium."""

import os
import shutil
from contextlib import contextmanager

from selenium import webdriver
from serving import wait_until

CHROMIUM = shutil.which("chromium")
DRIVER = shutil.which("chromedriver")
_FLAGS = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"


class Page:
    def __init__(self, driver):
        self.driver = driver

    def find(self, selector):
        return wait_until(lambda: self.driver.find_elements("css selector", selector))[0]

    def read(self, name):
        script = "return document.querySelector(arguments[0])?.value ?? ''"
        return self.driver.execute_script(script, f"#{name} :is(textarea, input)")

    def write(self, name, text):
        self.find(f"#{name} :is(textarea, input)").send_keys(text)

    def click(self, name):
        self.find(f"#{name}").click()


@contextmanager
def opened(url):
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [*_FLAGS.split(), "disable-sync", "window-size=1200,1100", *(["no-sandbox"] if is_root else [])]:
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        driver.get(url)
        yield Page(driver)
