//! Which of the folders around a picture is its class.
//!
//! Nesting cannot tell: `cat/2023` and `train/cat` are alike but for their names.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

/// Names the classes of a folder that is ambiguous, one a line.
const LIST: &str = "classes.txt";
/// Words for the parts of a data set.
const SPLITS: [&str; 12] = [
    "batch",
    "dev",
    "eval",
    "evaluation",
    "fold",
    "test",
    "testing",
    "train",
    "training",
    "val",
    "valid",
    "validation",
];

/// The class of each of `routes`, which are the names of the folders from `root` down to a picture.
pub fn of<'a>(root: &Path, routes: &'a [Vec<String>]) -> Result<Vec<&'a str>> {
    let list = root.join(LIST);
    match infer(routes) {
        Ok(classes) => Ok(classes),
        Err(_) if list.exists() => listed(&list, routes).with_context(|| format!("cannot use {}", list.display())),
        Err(doubt) => {
            bail!("{} is ambiguous: {doubt}. Name the classes in {}, one a line", root.display(), list.display())
        }
    }
}

fn infer(routes: &[Vec<String>]) -> Result<Vec<&str>> {
    let mut routes: Vec<&[String]> = routes.iter().map(Vec::as_slice).collect();
    while is_redundant(&routes, first) {
        routes.iter_mut().for_each(|route| *route = &route[1..]);
    }
    routes.iter_mut().for_each(|route| *route = without_date(route));
    while is_redundant(&routes, last) {
        routes.iter_mut().for_each(|route| *route = &route[..route.len() - 1]);
    }

    let distinct = BTreeSet::from_iter(routes.iter().copied());
    let [outer, inner] = [first, last].map(|end| BTreeSet::from_iter(distinct.iter().map(|route| end(route))));
    let are_splits = inner.len() > 1 && inner.iter().all(|name| SPLITS.contains(&name.to_lowercase().as_str()));
    ensure!(!are_splits, "{} are named like parts of a data set, not classes", some(&inner));
    // Beside plain classes, a nested one whose folders each hold nothing else groups its pictures in one way only.
    let is_certain = distinct.iter().any(|route| route.len() == 1) && [outer.len(), inner.len()] == [distinct.len(); 2];
    ensure!(is_certain, "the classes may be {}, or {}", some(&outer), some(&inner));
    for route in distinct.iter().filter(|route| route.len() > 1) {
        eprintln!("the class of {} is taken to be `{}`", route.join("/"), last(route));
    }
    Ok(routes.into_iter().map(last).collect())
}

fn listed<'a>(list: &Path, routes: &'a [Vec<String>]) -> Result<Vec<&'a str>> {
    let bytes = fs::read(list)?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let names: BTreeSet<&str> = text.lines().map(str::trim).filter(|name| !name.is_empty()).collect();
    let class = |route: &'a Vec<String>| {
        let mut found = BTreeSet::from_iter(route.iter().map(String::as_str).filter(|name| names.contains(name)));
        ensure!(found.len() < 2, "the pictures in {} would be of {}", route.join("/"), some(&found));
        found.pop_first().with_context(|| format!("it names no class for the pictures in {}", route.join("/")))
    };
    let classes: Vec<&str> = routes.iter().map(class).collect::<Result<_>>()?;
    let unused = BTreeSet::from_iter(names.iter().copied().filter(|name| !classes.contains(name)));
    ensure!(unused.is_empty(), "there are no pictures of {}", some(&unused));
    Ok(classes)
}

fn first(route: &[String]) -> &str {
    &route[0]
}

fn last(route: &[String]) -> &str {
    &route[route.len() - 1]
}

/// Whether the folders at one end of all routes tell no classes apart, and others remain.
fn is_redundant(routes: &[&[String]], end: fn(&[String]) -> &str) -> bool {
    let all = |holds: &dyn Fn(&str) -> bool| routes.iter().all(|route| route.len() > 1 && holds(end(route)));
    all(&|name| name == end(routes[0])) || all(&is_split) || all(&is_date)
}

/// `cat` of `cat/2023` or `cat/2023/07/14`.
fn without_date(route: &[String]) -> &[String] {
    let is_number = |name: &String| name.bytes().all(|it| it.is_ascii_digit());
    let is_tail = |&at: &usize| is_date(&route[at]) && route[at + 1..].iter().all(|it| is_date(it) || is_number(it));
    &route[..(1..route.len()).find(is_tail).unwrap_or(route.len())]
}

/// As `test`, `Training` or `seg_train2` are.
fn is_split(name: &str) -> bool {
    name.to_lowercase().split(|it: char| !it.is_alphabetic()).any(|word| SPLITS.contains(&word))
}

/// As `2023`, `2023-07` or `20230714` are.
fn is_date(name: &str) -> bool {
    let digits = name.bytes().take_while(u8::is_ascii_digit).count();
    let has_year = matches!(digits, 4 | 6 | 8) && ("1900".."2100").contains(&&name[..4]);
    has_year && !name.contains(char::is_alphabetic)
}

/// The first few, for a message.
fn some(names: &BTreeSet<&str>) -> String {
    const SHOWN: usize = 4;
    let shown: Vec<String> = names.iter().take(SHOWN).map(|name| format!("`{name}`")).collect();
    shown.join(", ") + if names.len() > SHOWN { ", …" } else { "" }
}
