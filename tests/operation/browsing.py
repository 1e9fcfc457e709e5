"""A real Chromium, and what the tests ask of a page."""

import contextlib
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

from harness import need, wait_until

CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage"
)
# As WebDriver names them.
TAB, ENTER = "\ue004", "\ue007"
# A page then updates four times a second, and a test spends less time waiting for it.
HURRY = """
const real = setTimeout;
setTimeout = (run, ms, ...rest) => real(run, [1000, 2000].includes(ms) ? 250 : ms, ...rest);
"""
RUN_AXE = """
axe.run().then(({violations, passes}) => arguments[0]([
  violations.flatMap(rule => rule.nodes.map(node => `${rule.id}: ${node.html}`)), passes.length]))
"""


@contextlib.contextmanager
def chromium():
    need(find_spec("selenium"), "needs selenium: pip install selenium")
    from selenium import webdriver

    remedy = "needs a browser: apt-get install chromium chromium-driver"
    options = webdriver.ChromeOptions()
    options.binary_location = need(shutil.which("chromium"), remedy)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in CHROMIUM_FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    service = webdriver.ChromeService(need(shutil.which("chromedriver"), remedy))
    with webdriver.Chrome(options, service) as driver:
        driver.set_script_timeout(120)
        driver.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": HURRY})
        yield Browser(driver)


class Browser:
    def __init__(self, driver):
        self.driver, self.run = driver, driver.execute_script

    def open(self, port, path="/"):
        self.driver.get(f"http://127.0.0.1:{port}{path}")

    def reset(self):
        self.driver.get("about:blank")
        self.set_offline(False)
        self.driver.delete_all_cookies()
        self.driver.get_log("browser")

    def find(self, selector):
        return wait_until(lambda: self.driver.find_elements("css selector", selector), selector)[0]

    def text(self, selector):
        """Of all that match and are shown, in one step, because the page may be changing."""
        return self.run(
            "return [...document.querySelectorAll(arguments[0])]"
            ".filter(each => each.checkVisibility()).map(each => each.innerText).join('\\n')",
            selector,
        )

    def see(self, selector, text, count=1):
        wait_until(lambda: self.text(selector).count(text) >= count, f"{text!r} in {selector}")

    def press(self, key):
        from selenium.webdriver import ActionChains

        ActionChains(self.driver).send_keys(key).perform()

    def dismiss(self):
        """Waits for a question, says no, and returns its text."""
        from selenium.webdriver.support.expected_conditions import alert_is_present

        alert = wait_until(lambda: alert_is_present()(self.driver))
        text = alert.text
        alert.dismiss()
        return text

    def focused(self):
        return self.driver.switch_to.active_element

    def set_offline(self, offline):
        self.driver.set_network_conditions(offline=offline, latency=0, throughput=-1)

    def emulate(self, width, scheme, height=800):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", media)

    def check_accessibility(self):
        """With axe, on a desktop in light mode and on a phone in dark mode."""
        axe = Path(find_spec("axe_playwright_python").origin).with_name("axe.min.js")
        self.run(axe.read_text())
        for width, scheme in ((360, "dark"), (1280, "light")):
            self.emulate(width, scheme)
            violations, passes = self.driver.execute_async_script(RUN_AXE)
            assert (violations, passes > 10) == ([], True), (self.driver.current_url, scheme)
            assert self.run("return document.documentElement.scrollWidth") <= width

    def check_sources(self, port):
        """All that the page loaded came from its own server, and no script or policy failed."""
        fetched = self.run("return performance.getEntries().map(each => each.name)")
        assert {name.split("/")[2] for name in fetched if "://" in name} == {f"127.0.0.1:{port}"}
        log = self.driver.get_log("browser")
        assert [each for each in log if each["source"] in ("javascript", "security")] == []
