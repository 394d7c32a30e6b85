"""A walk through every view of the format-1 logs, wherever they have been put."""

from playwright.sync_api import expect

from tests.reading.format_1 import training

FORMAT_1 = training.LOGS


def see_every_view(open_tab, server, run, snapshots=True):
    frame = open_tab(server, run=run, step=0).frame
    expect(frame.get_by_label("Run", exact=True)).to_have_value(run)
    expect(frame.get_by_role("img", name="by layer and step")).to_be_visible()

    frame.get_by_label("head", exact=True).click()
    card = frame.get_by_role("region", name="activation head", exact=True)
    expect(card.get_by_role("img", name="Histograms over time")).to_be_visible()
    expect(card).to_contain_text("At step 0")

    frame.get_by_role("button", name="graph", exact=True).click()
    expect(frame.locator("main").get_by_role("button", name="head", exact=True)).to_be_visible()
    expect(frame.get_by_role("alert")).to_have_count(0)

    frame.get_by_role("button", name="tensors", exact=True).click()
    if snapshots:
        first = training.INITIAL["head/kernel"][0, 0]
        expect(frame.get_by_label("Values")).to_contain_text(f"{first:.6f}"[:5])
    return frame
