import itertools

from hypothesis import given
from hypothesis import strategies as st

from r2e_release.images.stacks.cuts import MOST_CUTS, Chain, plan_sharing, rounds


def chain(recipe):
    """Capitals are a base's blobs, small letters are steps, and a dot only makes a folder."""
    weights = itertools.accumulate((link != "." for link in recipe), initial=0)
    keys = tuple(f"{recipe[0]}:{recipe[:at]}" for at in range(len(recipe) + 1))
    return Chain(keys, sum(map(str.isupper, recipe)), tuple(weights))


def beginnings(*recipes, layered=True):
    sharing = plan_sharing({it: chain(it) for it in recipes}, layered=layered)
    return {it: [it[:at] for at in sharing[it].cuts] for it in recipes}


def test_a_lone_image_is_its_base_and_one_layer():
    assert beginnings("ABxyz") == {"ABxyz": ["AB"]}


def test_recipes_are_cut_where_they_branch_and_nowhere_else():
    assert beginnings("Aabcx", "Aabcy", "Aabz", "Aw") == {
        "Aabcx": ["A", "Aab", "Aabc"],
        "Aabcy": ["A", "Aab", "Aabc"],
        "Aabz": ["A", "Aab"],
        "Aw": ["A"],
    }


def test_prebuilt_images_share_the_blobs_that_they_begin_with():
    assert beginnings("ABCD", "ABCE", "ABF") == {"ABCD": ["AB", "ABC"], "ABCE": ["AB", "ABC"], "ABF": ["AB"]}


def test_a_shared_workdir_is_not_worth_a_mount():
    assert beginnings("A.x", "A.y") == {"A.x": ["A"], "A.y": ["A"]}


def test_flat_images_get_layers_only_where_many_share_a_base():
    cuts = beginnings("Ax", "Ay", "Az", "Bx", "By", layered=False)
    assert cuts == {"Ax": ["A"], "Ay": ["A"], "Az": ["A"], "Bx": [], "By": []}


def test_a_stack_is_bounded():
    recipes = [f"A{'a' * depth}b" for depth in range(40)]
    assert max(map(len, beginnings(*recipes).values())) == 1 + MOST_CUTS


@given(st.sets(st.from_regex(r"[AB]{1,2}[ab.]{0,5}", fullmatch=True), max_size=12))
def test_rounds_make_each_shared_layer_once_before_anyone_else_needs_it(recipes):
    shared = beginnings(*sorted(recipes))
    made = set()
    for names in rounds(shared):
        new = [key for name in names for key in shared[name] if key not in made]
        assert new and len(new) == len(set(new))
        made.update(new)
    left = [key for keys in shared.values() for key in keys if key not in made]
    assert len(left) == len(set(left))
