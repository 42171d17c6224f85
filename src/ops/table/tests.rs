use super::{Door, Entry, entries};

/// `try_matmul` and `matmul_with` are forms of `matmul`.
fn plain_form(function: &str) -> &str {
    function.trim_start_matches("try_").trim_end_matches("_with")
}

fn calls(entry: &Entry, function: &str) -> bool {
    let (small, large) = (entry.small.iter().map(|it| it.text), entry.large.iter().map(|it| it.text));
    let texts = small.chain(large).chain(entry.rows.iter().map(|it| it.text));
    let mut paths = texts.flat_map(|text| text.split("ops::").skip(1));
    paths.any(|path| path.split(['(', ':']).next().map(plain_form) == Some(plain_form(function)))
}

#[test]
fn every_public_op_has_an_entry_that_each_kind_of_test_can_run() {
    let exports = include_str!("../mod.rs").split("\npub use ").skip(1).filter_map(|it| it.split(';').next());
    let names = exports.flat_map(|export| export.rsplit("::").next().unwrap().split(['{', ',', '}']).map(str::trim));
    // `matmul_plans` only lists plans, and launches nothing.
    let functions: Vec<&str> = names.filter(|it| it.starts_with(char::is_lowercase) && *it != "matmul_plans").collect();
    assert!(functions.contains(&"attention") && functions.contains(&"try_softmax"), "{functions:?}");

    let is_whole = |entry: &Entry| entry.small.iter().any(|it| it.door == Door::Custom) && !entry.large.is_empty();
    let has_entry = |function| entries().any(|entry| calls(entry, function) && is_whole(entry));
    let missing: Vec<&str> = functions.into_iter().filter(|it| !has_entry(it)).collect();
    assert!(missing.is_empty(), "no entry with a `small Custom` and a `large` sample calls {missing:?}");
}
