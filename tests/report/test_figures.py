from dpshift.report import figures


def test_no_two_of_many_curves_look_alike():
    looks = [figures._look(number) for number in range(42)]
    assert len(set(looks)) == 42
    assert len({colour for colour, _ in looks[:7]}) == 7  # the source paper's noise levels
