//! The lists of products that the tuning example and the benchmarks read.

use burn::prelude::*;

use crate::process::{FORCED, installed};
use crate::shapes::{Layout, Precision, Problem, read_csv};

#[test]
fn a_list_reads_the_same_however_it_was_saved() {
    let plain = read_csv("m,n,k,layout\n2,3,4,TN\n5,6,7,NN\n".as_bytes()).unwrap();
    assert_eq!((plain[0].extents(), plain[0].layout, plain.len()), ([2, 3, 4], Layout::Tn, 2));
    let saved = "\u{feff}M, N ,K,Layout\r\n\r\n2, 3,4,TN\r\n,,,\r\n5,6,7,NN";
    assert_eq!(read_csv(saved.as_bytes()).unwrap(), plain);
    assert_eq!("5x6x7".parse::<Problem>().unwrap(), plain[1]);
}

#[test]
fn a_bad_list_names_the_line_or_the_column() {
    for (text, cause) in [
        ("m,n,k\n1,2,3\n1,two,3\n", "line 3"),
        ("m,n,k\n1,0,3\n", "line 2"),
        ("m,n,k\n1,2\n", "line 2"),
        ("m,n,k,layout\n1,2,3,XY\n", "line 2"),
        ("m,n,k\n1,500,6,7\n", "line 2 (`1,500,6,7`) has more values"),
        ("m;n;k\n1;2;3\n", "between commas, it has [\"m;n;k\"]"),
        ("m,n\n1,2\n", "no column `k`"),
        ("m,n,k\n", "no rows"),
    ] {
        let message = format!("{:#}", read_csv(text.as_bytes()).unwrap_err());
        assert!(message.contains(cause), "{message}");
    }
    assert!("4x4".parse::<Problem>().unwrap_err().to_string().contains("MxNxK"));
}

#[test]
fn operands_have_the_listed_layout() {
    installed(FORCED, || {
        Precision::F32.check(&Device::default()).unwrap();
        for problem in read_csv("m,n,k,layout\n2,3,4,NN\n2,3,4,NT\n2,3,4,TN\n2,3,4,TT".as_bytes()).unwrap() {
            let (lhs, rhs) = problem.operands(Precision::F32, &Device::default());
            lhs.matmul(rhs).into_data();
            assert!(burn_tile::report().rows().iter().any(|row| row.problem == format!("matmul f32 {problem}")));
        }
    });
}
