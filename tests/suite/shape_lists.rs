//! The lists of products that the tuning example and the benchmarks read.

use std::fs;

use burn::prelude::*;
use burn_tile_examples::shapes::{Layout, Precision, Problem, read_csv};
use burn_tile_examples::tuning_checks::{CAPTION, check_fit, check_outputs};

use crate::process::{FORCED, installed};

#[test]
fn a_list_reads_the_same_however_it_was_saved() {
    let plain = read_csv("m,n,k,layout\n2,3,4,TN\n5,6,7,NN\n".as_bytes()).unwrap();
    assert_eq!((plain[0].extents(), plain[0].layout, plain.len()), ([2, 3, 4], Layout::Tn, 2));
    let saved = "\u{feff}M, N ,K,Layout\r\n\r\n2, 3,4,TN\r\n,,,\r\n5,6,7,NN";
    assert_eq!(read_csv(saved.as_bytes()).unwrap(), plain);
    assert_eq!("5x6x7".parse::<Problem>().unwrap(), plain[1]);

    let utf16 = |order: fn(u16) -> [u8; 2]| saved.encode_utf16().flat_map(order).collect::<Vec<u8>>();
    for bytes in [
        &utf16(u16::to_le_bytes)[..],
        &utf16(u16::to_be_bytes),
        b"m,n,k,layout,r\xf4le\n2,3,4,TN,caf\xe9\n5,6,7,NN,3\xd73\n",
        b",,,\rm,n,k,layout\r2,3,4,tn\r5,6,7,\r",
        b"m,n,k,layout,note\n2,3,4,Tn,a 12\" wafer\n5,6,7",
        b"m,n,k,layout,note\r\n2,3,4,TN,\"two,\r\n\"\"lines\"\"\"\r\n\"5\",6,7,NN,\"\"\r\n",
    ] {
        assert_eq!(read_csv(bytes).unwrap(), plain, "{}", bytes.escape_ascii());
    }
}

#[test]
fn an_unclosed_quote_names_its_line() {
    for rest in ["\"open\n4,5,6,\n", "\"open\n4,5,6,\"shut\"\n", "\"open\n4,5,6,\"open\n", "\"\n4,5,6,\"\n", "\"open\n"]
    {
        for ending in ["\n", "\r\n", "\r"] {
            let text = format!("m,n,k,note\n7,8,9,\n\n1,2,3,{rest}").replace('\n', ending);
            let message = format!("{:#}", read_csv(text.as_bytes()).unwrap_err());
            assert!(message.starts_with("line 4 (`1,2,3,\"") && message.contains("not closed"), "{message}");
        }
    }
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
        ("m\tn\tk\n1\t2\t3\n", "not semicolons or tabs"),
        ("m\0,\0n\0,\0k\0", "UTF-16 with no byte-order mark"),
        ("m,n,k,\"note\n1,2,3\n", "line 1 (`m,n,k,\"note`) has a `\"` that is not closed"),
        ("m,n,k,K\n1,2,3,4\n", "column `k` more than once"),
        ("m,n,k\r\n\r\n1,2,1.024\r\n", "line 3 (`1,2,1.024`): k is `1.024`"),
    ] {
        let message = format!("{:#}", read_csv(text.as_bytes()).unwrap_err());
        assert!(message.contains(cause), "{message}");
    }
    assert!("4x4".parse::<Problem>().unwrap_err().to_string().contains("MxNxK"));
    assert!(format!("{:#}", read_csv(&b"m,n,k,scale\n1,2,3,\xe9"[..]).unwrap_err()).contains("scale is not in UTF-8"));
    assert!(read_csv(std::io::repeat(b'1')).unwrap_err().to_string().contains("too long"));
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

#[test]
fn a_product_that_cannot_fit_is_refused_before_it_is_allocated() {
    installed(FORCED, || {
        let check = |shape: &str, device| check_fit(&shape.parse().unwrap(), Precision::F32, &device);
        check("64x64x16384", Device::default()).unwrap();
        for (shape, matrix) in [
            ("1000000x1000000x1", "result"),
            ("1x1000000x1000000", "right operand"),
            ("4294967296x1x4294967296", "left operand"),
        ] {
            let message = check(shape, Device::default()).unwrap_err().to_string();
            assert!(message.starts_with(&format!("{shape} NN does not fit: its {matrix}")), "{message}");
        }
        assert!(check("1x1x1", Device::flex()).unwrap_err().to_string().contains("no tile kernels"));
    });
}

#[test]
fn tuning_replaces_only_its_own_outputs() {
    installed(FORCED, || {
        let check =
            |svg: &str, export: &str| check_outputs(svg.as_ref(), export.as_ref()).map_err(|it| format!("{it:#}"));
        check("tune.svg", "new/tune.bundle").unwrap();
        fs::write("tune.svg", format!("<svg><text>{CAPTION} a device</text></svg>")).unwrap();
        cubecl::environment::bundle().save("tune.bundle", cubecl::bundle::BundleFormat::Flat).unwrap();
        check("tune.svg", "tune.bundle").unwrap();
        check("/dev/null", "tune.bundle").unwrap();

        fs::write("mine.svg", "<svg>a melody</svg>").unwrap();
        for (svg, export, cause) in [
            ("mine.svg", "tune.bundle", "--svg mine.svg: it exists and is not a drawing"),
            ("tune.svg", "mine.svg", "--export mine.svg: it exists and is not a bundle"),
            ("new", "tune.bundle", "--svg new: it is not a plain file"),
            ("tune.svg", "mine.svg/tune.bundle", "cannot write in mine.svg"),
            ("out", "new/../out", "both name out"),
        ] {
            let message = check(svg, export).unwrap_err();
            assert!(message.contains(cause), "{message}");
        }
        assert_eq!(fs::read_to_string("mine.svg").unwrap(), "<svg>a melody</svg>");
    });
}
