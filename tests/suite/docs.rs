//! The docs' snippets that are parts of an example. The others are whole programs, and run as doctests.

fn snippets(page: &str) -> Vec<&str> {
    page.split("```rust\n").skip(1).map(|rest| rest.split("```").next().unwrap()).collect()
}

#[test]
fn the_readme_shows_the_quickstart_whole() {
    let (_, program) = include_str!("../../examples/quickstart.rs").split_once("\n\n").unwrap();
    assert_eq!(snippets(include_str!("../../README.md")), [program]);
}

#[test]
fn the_kernel_tutorial_quotes_its_example() {
    let example = include_str!("../../examples/common/src/custom_kernel.rs");
    let snippets = snippets(include_str!("../../docs/writing-a-kernel.md"));
    assert_eq!(snippets.len(), 4);
    snippets.into_iter().for_each(|snippet| assert!(example.contains(snippet), "{snippet}"));
}
