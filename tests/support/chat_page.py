"""Works the chat page as a user would, through Playwright."""

from playwright.sync_api import expect

from tests.support.prompts import saying

# The tests' browser resolves this name to loopback, but treats it as another machine, over plain http.
OTHER_MACHINE = "chat.test"
# The model never ends an answer to a request with these fields.
ENDLESS = {"grammar": 'root ::= "word\\n\\n" root', "ignore_eos": True}


def says(text):
    """Returns request fields that make the model answer with `text`."""
    return {"grammar": saying(text)}


class ChatPage:
    """The page of a real server. `fields` are added to its requests, and `sent` has each one's messages."""

    def __init__(self, page, url):
        self.page, self.fields, self.sent = page, {}, []
        self.box = page.get_by_label("Message")
        page.route("**/completions", self._add_fields)
        page.goto(url)

    def _add_fields(self, route):
        body = route.request.post_data_json
        self.sent.append([message["content"] for message in body["messages"]])
        fields = self.fields(body) if callable(self.fields) else self.fields
        route.continue_(post_data=body | fields)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text, fields):
        self.fields = fields
        self.box.fill(text)
        self.box.press("Enter")

    def ask(self, text, fields):
        """Sends `text`, and waits until the answer has ended."""
        self.send(text, fields)
        expect(self.button("Send")).to_be_visible()

    def start_endless_answer(self):
        self.send("Go on", ENDLESS)
        expect(self.page.locator(".content").last).to_contain_text("word")
