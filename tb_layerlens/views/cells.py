"""Text for the cells of a CSV file."""

import re

from tb_layerlens.records.names import printable


def inert(text: str) -> str:
    """A stranger's name must steer neither a terminal nor a spreadsheet.

    Some spreadsheets split cells at semicolons, so a formula could begin after one, too.
    """
    return re.sub(r'(^|;)(?=[ "]*[-+=@])', r"\1'", printable(text))
