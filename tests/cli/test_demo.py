from tests.support.programs import needs


def test_the_demo_loses_a_file_and_a_cart_and_gets_both_back(cli, forkback_home):
    output = cli("demo", env={"FORKBACK_CRIU": str(needs("criu"))}).stdout
    assert "model is scripted" in output
    assert [line for line in output.splitlines() if line.startswith("prices.py has")] == [
        "prices.py has 7 lines, and the cart holds: apple, pear",
        "prices.py has 0 lines, and the cart holds: nothing",
        "prices.py has 7 lines, and the cart holds: apple, pear",
    ]
    assert "Applied retry: 1 file" in output
    assert list(forkback_home.glob("stores/*")) == []
