"""Asking the dashboard as a WSGI application, and reading its pages."""

import html
import re

from werkzeug.test import Client

from gsyncinvoke.web import dashboard


def visitor(*sources, access="write"):
    return Client(dashboard(*sources, authorize=lambda _: access))


def words(response, status=200):
    assert response.status_code == status, response.text
    return text_of(response.text)


def text_of(page):
    """Tags inside a word or before a full stop leave no space."""
    page = re.sub("</?(b|code)( [^>]*)?>|</a>(?=[.,:?])", "", page)
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())


def attention(page):
    return text_of(re.search('<section id="attention".*?</section>', page, re.DOTALL)[0])


def post(client, path, headers=(), **form):
    client.get("/nowhere")
    form.setdefault("csrf", client.get_cookie("gsyncinvoke_csrf").value)
    return client.post(path, data=form, headers=dict(headers), follow_redirects=True)


def button(client, response, name):
    """Returns what clicks a button of that page, as often as it is called."""
    form = re.search(f'<form id="{name}" .*?</form>', response.text, re.DOTALL)[0]
    target = html.unescape(re.search('action="([^"]*)"', form)[1])
    fields = {k: html.unescape(v) for k, v in re.findall('name="(.*?)" value="(.*?)"', form)}
    return lambda: client.post(target, data=fields, follow_redirects=True)


def listed(response):
    return [int(number) for number in re.findall(r'<tr id="task-(\d+)"', response.text)]


def link(response, name):
    found = re.search(f'id="{name}" href="([^"#]*)', response.text)
    return found and html.unescape(found[1])
