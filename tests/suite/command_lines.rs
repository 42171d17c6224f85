//! Flags that make no sense, sizes that cannot fit, and the file that `--compare` draws in.

use std::fs;

use burn::prelude::*;
use burn_tile_examples::cnn::Cnn;
use burn_tile_examples::flags;
use burn_tile_examples::footprint::Footprint;
use burn_tile_examples::footprint::transformer::Transformer;
use burn_tile_examples::trainer::plot_file;

use crate::process::isolated;
use crate::support::largest_buffer_bytes;

#[test]
fn a_rate_or_a_temperature_makes_sense_in_f32() {
    for text in ["NaN", "inf", "-1", "-1e-3", "1e39", "fast"] {
        assert!(flags::learning_rate(text).is_err() && flags::temperature(text).is_err(), "{text}");
    }
    assert!(flags::learning_rate("0").is_err() && flags::learning_rate("1e-60").is_err());
    assert_eq!((flags::learning_rate("5e-3").unwrap(), flags::temperature("0").unwrap()), (5e-3, 0.0));
}

#[test]
fn a_size_that_cannot_fit_is_refused_with_its_flags() {
    const SMALL: Transformer =
        Transformer { vocabulary: 256, width: 64, inner: 256, heads: 2, layers: 2, keeps_logits: true };
    isolated(&[], || {
        for devices in [[Device::default().autodiff()], [Device::flex().autodiff()]] {
            SMALL.footprint(32, 64).ensure_fits("", &devices).unwrap();
            for footprint in [
                SMALL.footprint(usize::MAX, 64),
                SMALL.footprint(1, 10_000_000),
                Transformer { width: 1 << 20, inner: 1 << 22, ..SMALL }.footprint(1, 1),
                Transformer { width: 1, inner: 4, heads: 1, layers: 1 << 32, ..SMALL }.footprint(1, 1),
            ] {
                let message = footprint.ensure_fits("--flag 7", &devices).unwrap_err().to_string();
                assert!(message.starts_with("--flag 7 cannot fit"), "{message}");
            }
        }
        let [largest, larger] = [0, 1].map(|more| {
            let largest_tensor = (largest_buffer_bytes() / 4 + more) as f64;
            Footprint { largest_tensor, ..Footprint::on_host(0.0) }.ensure_fits("", &[Device::default().autodiff()])
        });
        assert!(largest.is_ok() && larger.unwrap_err().to_string().contains("in one tensor"));
        assert_eq!(Cnn::cells(15), [16 * 15 * 15, 32 * 8 * 8, 32 * 4 * 4, 64 * 2 * 2].map(f64::from));
    });
}

#[test]
fn a_plot_replaces_only_a_plot_that_nobody_has_edited() {
    let folder = tempfile::tempdir().unwrap();
    let path = &folder.path().join("compare.svg");
    assert!(plot_file::ensure_writable(&folder.path().join("nowhere/compare.svg")).is_err());
    plot_file::ensure_writable(path).unwrap();
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);

    for svg in ["<svg>first</svg>\n", "<svg>second</svg>\n"] {
        plot_file::write(path, svg).unwrap();
        assert!(fs::read_to_string(path).unwrap().starts_with(svg));
    }
    for theirs in [fs::read_to_string(path).unwrap().replace("second", "edited"), "<svg>theirs</svg>".into()] {
        fs::write(path, &theirs).unwrap();
        let message = format!("{:#}", plot_file::write(path, "<svg/>").unwrap_err());
        assert!(message.contains("compare.svg") && message.contains("another name"), "{message}");
        assert_eq!(fs::read_to_string(path).unwrap(), theirs);
    }
}
