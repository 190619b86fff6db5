from tui.dashboard.panes.source import highlighted


def test_highlighting_keeps_each_line_at_its_number():
    source = '\ufeff\r\nif x:  # why\r\n\ty = """a\r\n\r\nb""" + 2\r\nz = (\'unfinished'
    lines = highlighted(source)
    texts = ["".join(text for text, _ in line) for line in lines]
    assert texts == ["", "if x:  # why", '    y = """a', "", 'b""" + 2', "z = ('unfinished"]
    assert {("if", "series-3"), ("# why", "muted")} <= set(lines[1])
    assert {("b", "good"), ("2", "series-1")} <= set(lines[4])
