//! One bucket's search on simulated devices, with every step granted.

use super::*;
use crate::tune::simulated::{Machine, Simulated};

const SHAPES: [[usize; 3]; 3] = [[1, 4096, 4096], [64, 64, 65_536], [2048; 3]];

fn devices() -> Vec<Simulated> {
    [Machine::h100(), Machine::software()].iter().flat_map(|it| SHAPES.map(|shape| Simulated::new(it, shape))).collect()
}

fn start(device: &Simulated) -> Search {
    Search::new(device.bucket, Progress::new(device.pick()), None)
}

/// Goes on until no step is left, or for `most_turns`, and holds each step to the expense that it named.
fn play(device: &mut Simulated, search: &mut Search, depth: Depth, burn: BurnsKernel, most_turns: usize) {
    for _ in 0..most_turns {
        let Some(expense) = search.expense(depth, burn) else { break };
        let (compiles, runs, had_burn_tuned) = (device.compiled.len(), device.runs, device.has_burn_tuned);
        if !search.is_resting() {
            search.advance(depth, device);
        }
        let may_compile = matches!(expense, Expense::Compile | Expense::BurnsTuning);
        assert!(device.compiled.len() <= compiles + usize::from(may_compile) && device.runs <= runs + 3, "{expense:?}");
        assert!(device.has_burn_tuned == had_burn_tuned || expense == Expense::BurnsTuning);
    }
}

fn searched(mut device: Simulated, depth: Depth, burn: BurnsKernel) -> (Progress, Simulated) {
    let mut search = start(&device);
    play(&mut device, &mut search, depth, burn, 5000);
    (search.progress, device)
}

fn slowness(device: &Simulated, plan: Plan) -> f64 {
    device.seconds(Contender::Plan(plan)) / device.estimate()
}

#[test]
fn either_search_replaces_a_slow_pick_by_a_plan_or_by_burns_kernel() {
    for device in devices() {
        for (slow_kernel, burn) in [(1.0, 3.0), (3.0, 3.0), (1.0, 0.2), (20.0, 0.2)] {
            for depth in [Depth::Brief, Depth::Thorough] {
                let device = Simulated { slow_kernel, burn, ..device.clone() };
                let (progress, device) = searched(device, depth, BurnsKernel::Untuned);
                let case = format!("{}, {depth:?}, pick {slow_kernel}x, Burn {burn}x", device.bucket);
                assert!(progress.is_over && progress.burn_wins == Some(burn < 1.0), "{case}");
                assert!(slowness(&device, progress.champion) <= 1.35, "{case}");
            }
        }
    }
}

#[test]
fn a_brief_search_that_finds_nothing_stops_early_and_a_thorough_one_goes_on() {
    for device in devices() {
        let mut device = Simulated { slow_kernel: 0.8, ..device };
        let mut search = start(&device);
        play(&mut device, &mut search, Depth::Brief, BurnsKernel::Absent, 5000);
        assert_eq!((device.compiled.len(), search.progress.is_over), (1 + PATIENCE, false), "{}", device.bucket);
        play(&mut device, &mut search, Depth::Thorough, BurnsKernel::Absent, 5000);
        assert!(device.compiled.len() > 8 && search.progress.is_over, "{}", device.bucket);
    }
}

#[test]
fn another_split_count_wins_before_anything_else_is_compiled() {
    let mut device = Simulated { slow_split: 10.0, ..Simulated::new(&Machine::h100(), [64, 64, 1 << 20]) };
    let mut search = start(&device);
    while search.progress.champion == device.pick() {
        play(&mut device, &mut search, Depth::Brief, BurnsKernel::Absent, 1);
    }
    assert_eq!(device.compiled, [device.pick()]);
}

#[test]
fn a_lead_within_the_noise_wins_no_duel_and_one_beyond_it_does() {
    let device = Simulated::new(&Machine::software(), SHAPES[0]);
    let wins = |burn: f64, noise: f64| {
        let mut device = Simulated { burn, machine: Machine { noise, ..Machine::software() }, ..device.clone() };
        let mut duel = || {
            let mut duel = Duel::new(Contender::Burn, false);
            std::iter::repeat_with(|| duel.step(device.pick(), &mut device).unwrap()).flatten().next().unwrap()
        };
        (0..1000).filter(|_| duel()).count()
    };
    let counts = [wins(1.0, 0.3), wins(0.93, 0.3), wins(0.93, 0.02), wins(0.4, 0.3)];
    assert!(counts[0] < 30 && counts[1] < 80 && counts[2] > 850 && counts[3] > 900, "{counts:?}");
}

#[test]
fn a_wrong_pick_is_found_out_and_judges_nobody() {
    let device = Simulated::new(&Machine::software(), SHAPES[2]);
    for depth in [Depth::Brief, Depth::Thorough] {
        let device = Simulated { slow_split: 0.1, wrong: vec![device.pick()], ..device.clone() };
        let (progress, device) = searched(device, depth, BurnsKernel::Absent);
        assert!(progress.champion != device.pick() && slowness(&device, progress.champion) <= 1.35, "{depth:?}");
    }
}

#[test]
fn nothing_is_concluded_from_noise_from_empty_timings_or_from_a_rival_that_fails() {
    let device = Simulated::new(&Machine::software(), SHAPES[0]);
    let outcome = |device| searched(device, Depth::Thorough, BurnsKernel::Untuned);
    for fruitless in [Simulated { is_noise: true, ..device.clone() }, Simulated { empty: 1.0, ..device.clone() }] {
        let (progress, fruitless) = outcome(fruitless);
        assert!(progress.tried == [device.pick()] && !progress.is_over && fruitless.runs < 80, "{progress:?}");
    }
    assert_eq!(outcome(Simulated { empty: 0.2, ..device.clone() }).0.burn_wins, Some(false));

    let (progress, _) = outcome(Simulated { burn: f64::NAN, ..device });
    assert!(progress.is_over && progress.burn_wins.is_none());
}

#[test]
fn a_search_that_is_cut_short_goes_on_where_it_was() {
    let fresh = Simulated::new(&Machine::h100(), SHAPES[2]);
    let (mut device, mut search) = (fresh.clone(), start(&fresh));
    while search.progress.tried.len() < 4 {
        play(&mut device, &mut search, Depth::Thorough, BurnsKernel::Absent, 1);
    }
    let (mut device, Progress { champion, tried, .. }) = (fresh, search.progress.clone());
    let mut resumed = Search::new(device.bucket, search.progress, None);
    play(&mut device, &mut resumed, Depth::Thorough, BurnsKernel::Absent, 5000);
    assert!(resumed.progress.is_over && tried.iter().all(|it| *it == champion || !device.compiled.contains(it)));
}
