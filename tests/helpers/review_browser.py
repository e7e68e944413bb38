"""Run the review server, and drive its page in Chromium."""

import threading
from contextlib import contextmanager

from undersea.survey.review import open_review_server


@contextmanager
def run_server(directory, port=0, reviewer="Ana"):
    with open_review_server(directory, port, reviewer) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01], daemon=True)
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join(10)
        assert not thread.is_alive()


class Tab:
    """A page of the review. Points are in the pixels of the displayed frame."""

    def __init__(self, context, url):
        self.page, self.errors, self.requests = context.new_page(), [], []
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.goto(url)
        self.wait_until_idle()

    def wait_until_idle(self):
        self.page.wait_for_selector('body[aria-busy="false"]')

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
        self.wait_until_idle()

    def enter_name(self, text, shortcut=None):
        """Type a name without waiting for its dialog, as a fast typist does."""
        if shortcut:
            self.page.keyboard.press(shortcut)
        self.page.keyboard.type(text)
        self.press_keys("Enter")

    def confirm_frame(self):
        self.page.wait_for_timeout(320)  # the page ignores a confirmation of a frame just displayed
        self.press_keys("Enter")

    def click_point(self, x, y):
        self.page.mouse.click(*self.to_screen(x, y))

    def drag_pointer(self, start, end):
        self.page.mouse.move(*self.to_screen(*start))
        self.page.mouse.down()
        self.page.mouse.move(*self.to_screen(*end), steps=2)
        self.page.mouse.up()

    def to_screen(self, x, y):
        script = """([x, y]) => {
            const point = new DOMPoint(x, y).matrixTransform(viewer.getScreenCTM());
            return [point.x, point.y];
        }"""
        return self.page.evaluate(script, [x, y])

    def get_texts(self, selector):
        return self.page.locator(selector).all_text_contents()

    def get_counts(self):
        return self.get_texts("#title span")

    def __getitem__(self, element_id):
        return self.page.locator(f"#{element_id}").text_content()
