//! The profile, the printed report and the doctor's page.

use std::time::Duration;

use burn::prelude::*;
use burn_tile::ops;
use burn_tile_examples::doctor;
use clap::Parser;

use crate::process::{FORCED, installed, isolated};
use crate::reference::Host;
use crate::support::launches;

#[test]
fn a_profile_lists_each_launch_with_its_time() {
    installed(FORCED, || {
        let (device, lhs, rhs) = (Device::default(), Host::integers([16, 2048], 1), Host::integers([2048, 16], 2));
        let (left, right) = (lhs.upload(), rhs.upload());
        let work = || left.clone().matmul(right.clone()).flip([0]).flip([0]);
        // The first call may also run a self-check.
        work().into_data();
        let (_, kernels) = launches(work);
        let _earlier = left.clone() + 1.0;
        let (result, profile) = burn_tile::profile(&device, work);
        lhs.matmul(&rhs).assert_is(result);

        let all = profile.launches();
        assert_eq!(all.len(), kernels.len(), "{profile}");
        assert!(all.iter().all(|it| it.time > Some(Duration::ZERO)), "{profile}");
        assert!(all.windows(2).all(|pair| pair[0].start + pair[0].time.unwrap() <= pair[1].start));
        let product = all.iter().find(|it| it.kernel == "tile_product").unwrap();
        assert!(product.is_tile && product.problem.as_deref() == Some("matmul f32 16x16x2048 NN"), "{product:?}");
        assert_eq!(product.plan, burn_tile::report().rows()[0].plan);
        assert_eq!(
            all.iter().filter(|it| !it.is_tile && it.kernel.contains("flip") && it.plan.is_none()).count(),
            2,
            "{profile}"
        );

        let table = profile.to_string();
        let shares = table
            .lines()
            .skip(2)
            .map(|line| line.split_whitespace().nth(1).unwrap().trim_end_matches('%').parse::<f64>().unwrap());
        let shares: Vec<f64> = shares.collect();
        assert!(shares.is_sorted_by(|a, b| a >= b) && (shares.iter().sum::<f64>() - 100.0).abs() < 0.5, "{table}");
        let trace: serde_json::Value = serde_json::from_str(&profile.trace()).unwrap();
        let events = trace["traceEvents"].as_array().unwrap();
        assert!(events.len() == all.len() && events.iter().all(|it| it["ph"] == "X" && it["dur"].as_f64() > Some(0.0)));
    });
}

#[test]
fn profiles_nest_outlast_a_panic_and_need_no_plugin() {
    isolated(&[], || {
        let (device, x) = (Device::default(), Host::integers([4, 4], 1).upload());
        let flip = || x.clone().flip([0]);
        let failed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            burn_tile::profile(&device, || panic!("in the work"))
        }));
        let ((_, (_, inner)), outer) = burn_tile::profile(&device, || (flip(), burn_tile::profile(&device, flip)));
        assert!(failed.is_err() && inner.launches().len() == 1 && outer.launches().len() == 2, "{outer}");
        assert_eq!(inner.launches()[0].time, outer.launches()[1].time);

        let (_, empty) = burn_tile::profile(&Device::flex(), || ());
        assert!(empty.launches().is_empty() && !empty.to_string().contains("NaN"));
    });
}

#[test]
fn the_printed_report_has_a_line_for_each_bucket_with_the_longest_first() {
    installed(&[], || {
        let device = Device::default();
        let ones = |shape: [usize; 2]| {
            Tensor::<2>::from_data(TensorData::new(vec![1f32; shape[0] * shape[1]], shape), &device)
        };
        // As in decoding, each call has one more key.
        for keys in 1..=1500 {
            let _scores = ones([1, 8]).matmul(ones([keys, 8]).transpose());
            device.sync().unwrap();
        }
        let large = ones([768, 768]);
        (0..6).for_each(|_| drop(large.clone().matmul(large.clone()).into_data()));

        let report = burn_tile::report();
        let text = report.to_string();
        assert!(text.lines().count() < 30 && text.contains("matmul f32 1x1536x8 NT or less"), "{text}");
        assert_eq!(report.rows().iter().map(|row| row.calls).sum::<u64>(), 1506);
        let millis: Vec<f64> =
            text.lines().skip(3).map(|line| line.split_whitespace().nth(1).unwrap().parse().unwrap()).collect();
        assert!(millis.is_sorted_by(|a, b| a >= b) && millis[0] > 0.0, "{text}");
    });
}

#[test]
fn the_doctor_fails_on_a_wrong_value() {
    isolated(FORCED, || {
        let (arguments, mut page) = (doctor::Arguments::parse_from(["", "--seconds", "0"]), Vec::new());
        let off_in_one_shape = |lhs: Tensor<2>, rhs| match lhs.dims()[0] {
            64 => ops::matmul(lhs, rhs) + 0.5,
            _ => ops::matmul(lhs, rhs),
        };
        let error = doctor::examine(&arguments, &mut page, off_in_one_shape).unwrap_err();
        let page = String::from_utf8(page).unwrap();
        assert_eq!(error.to_string(), "2 of these results are wrong", "{page}");
        assert_eq!(["WRONG", "out of time", "FAILED"].map(|it| page.matches(it).count()), [2, 12, 0], "{page}");
        assert!(page.contains(&format!("{:24} passed", "fma staged f32")) && !page.contains("Burn's kernel"), "{page}");
        assert!(matches!(burn_tile::diagnose(&Device::flex()), Err(burn_tile::Error::NotServed(_))));
    });
}
