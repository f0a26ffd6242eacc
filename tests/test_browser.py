"""The explorer in real JupyterLab. Opt-in: SCORE_TEST_SLOW=1, with selenium, chromium and chromedriver installed."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(not os.environ.get("SCORE_TEST_SLOW"), reason="opt-in: SCORE_TEST_SLOW=1")
SELECT_SCRIPT = """
for (const [dropdown, index] of arguments[0]) {
    dropdown.selectedIndex = index;
    dropdown.dispatchEvent(new Event("change", {bubbles: true}));
}
"""


@pytest.fixture
def open_notebook(tmp_path):
    """Return a function that opens a notebook of a copy of the project in JupyterLab, and returns the browser."""
    webdriver = pytest.importorskip("selenium.webdriver")
    shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    (tmp_path / "score").mkdir()
    for name in ("dvc.yaml", "params.yaml"):
        shutil.copy(ROOT / name, tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as temporary_socket:
        port = temporary_socket.getsockname()[1]
    token = secrets.token_hex()
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0

    server_flags = [
        f"--port={port}",
        "--ip=127.0.0.1",
        f"--IdentityProvider.token={token}",
        "--no-browser",
        "--expose-app-in-browser",
        "--LabApp.news_url=",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    browser_flags = [
        "--headless",
        "--disable-gpu",
        "--window-size=1400,1800",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--no-first-run",
        "--disable-quic",
    ]
    if is_root:
        server_flags.append("--allow-root")
        browser_flags.append("--no-sandbox")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in browser_flags:
        options.add_argument(flag)

    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    environment = os.environ | {"JUPYTER_CONFIG_DIR": str(tmp_path / "config")}
    command = [sys.executable, "-m", "jupyterlab", *server_flags]
    server = subprocess.Popen(command, cwd=tmp_path / "notebooks", env=environment)
    try:
        with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:

            def load_page(name):
                browser.get(f"http://127.0.0.1:{port}/doc/tree/{name}?token={token}")
                return browser

            wait_until(is_listening)
            yield load_page
    finally:
        server.terminate()
        server.wait()


def wait_until(condition, timeout=120, interval=0.2):
    """Call `condition` every `interval` seconds, and return its first truthy result."""
    for _ in range(round(timeout / interval)):
        if result := condition():
            return result
        time.sleep(interval)
    pytest.fail(f"The condition was still false after timeout={timeout} s.")


def test_selecting_a_dataset_or_stage_redraws_the_explorer(open_notebook):
    from selenium.webdriver.support.ui import Select

    browser = open_notebook("14_explorer.ipynb")
    is_idle_script = "return window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
    wait_until(lambda: browser.execute_script(is_idle_script))
    browser.execute_script("window.jupyterapp.commands.execute('notebook:run-all-cells')")
    image = wait_until(lambda: browser.find_elements("css selector", "img.widget-image"))[0]
    for dropdown_index, value in [(3, "synthetic-office"), (2, "1")]:
        previous_src = image.get_attribute("src")
        dropdowns = browser.find_elements("css selector", ".widget-dropdown select")
        Select(dropdowns[dropdown_index]).select_by_value(value)
        wait_until(lambda previous_src=previous_src: image.get_attribute("src") != previous_src)
    assert wait_until(lambda: image.get_property("naturalWidth")) > 700

    # Select a dataset with one protocol, and then the second protocol before the kernel has replaced the options.
    browser.execute_script(SELECT_SCRIPT, [[dropdowns[3], 0], [dropdowns[4], 1]])
    wait_until(lambda: dropdowns[4].get_property("value") == "general")
    assert not browser.find_elements("css selector", "[data-mime-type='application/vnd.jupyter.error']")
    if screenshot_directory := os.environ.get("SCORE_SCREENSHOTS"):
        browser.save_screenshot(f"{screenshot_directory}/explorer.png")
        for path in sorted((ROOT / "notebooks").glob("*.ipynb")):
            open_notebook(path.name).implicitly_wait(30)
            browser.find_element("css selector", ".jp-RenderedMarkdown h1")
            time.sleep(2)
            browser.save_screenshot(f"{screenshot_directory}/{path.stem}.png")
