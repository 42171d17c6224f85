//! The order in which streams, graphs and collectives do their work.

use std::sync::mpsc::{Receiver, channel};

use super::{CURRENT, Call, Copy, Driver, Exchange, Handle, Place, Side};
use crate::card::CARDS;
use crate::finding::Kind;
use crate::kernel::Geometry;
use crate::machine::Reduction;
use crate::ptx::Type;
use crate::status::{Error, Status};

const INCREMENT: &str = "atom.global.add.u32 %r, [%a], 1;";

/// Two cards, and the kinds of their findings.
fn driver() -> (Driver, Receiver<Kind>) {
    let (sender, findings) = channel();
    CURRENT.set(Some(0));
    (Driver::new(&CARDS[0], 2, move |finding| sender.send(finding.kind).unwrap()), findings)
}

impl Driver {
    /// A new stream, and a new word that holds `value`.
    fn stream_and_word(&mut self, card: usize, value: u32) -> (Handle, u64) {
        CURRENT.set(Some(card));
        let word = self.allocate(card, 4).unwrap();
        self.global.bytes(card, word, 4).unwrap().copy_from_slice(&value.to_le_bytes());
        (self.create_stream().unwrap(), word)
    }

    fn word(&mut self, address: u64) -> u32 {
        let card = self.card_of(address).unwrap();
        u32::from_le_bytes(self.global.bytes(card, address, 4).unwrap().try_into().unwrap())
    }

    fn run_on(&mut self, stream: Handle, body: &str, word: u64, threads: u32) -> Status {
        let module = self.load_module(&format!(
            ".version 9.0\n.target sm_80
            .entry k(.param .u64 p) {{ .reg .b32 %r; .reg .b64 %a; ld.param.u64 %a, [p]; {body} }}"
        ))?;
        let geometry = Geometry { grid: [1; 3], block: [threads, 1, 1], dynamic_shared_bytes: 0 };
        self.launch(self.function(module, "k")?, geometry, stream, word.to_le_bytes().into())
    }

    fn copy_word(&mut self, stream: Handle, target: u64, source: Place) {
        let side = |place| Side { place, pitch: 4 };
        let copy = Copy { target: side(Place::Device(target)), source: side(source), width: 4, height: 1 };
        // SAFETY: each test keeps its source on the host alive.
        unsafe { self.submit_copy(stream, copy) }.unwrap();
    }

    fn finishes(&mut self, stream: Handle) -> bool {
        self.advance(self.end_of(stream)).is_ok()
    }
}

#[test]
fn a_stream_sees_the_work_of_another_only_after_waiting_for_it() {
    let (mut driver, _findings) = driver();
    let [(producer, made), (consumer, seen)] = [0, 0].map(|card| driver.stream_and_word(card, 0));
    let [start, end] = [(); 2].map(|()| driver.create_event(true).unwrap());
    driver.record_event(start, producer).unwrap();
    driver.run_on(producer, INCREMENT, made, 3).unwrap();
    driver.record_event(end, producer).unwrap();
    driver.run_on(producer, INCREMENT, made, 1).unwrap();

    driver.copy_word(consumer, seen, Place::Device(made));
    assert!(driver.finishes(consumer));
    assert_eq!((driver.word(seen), driver.milliseconds_between(start, end)), (0, Err(Error::NOT_READY)));

    driver.make_stream_wait(consumer, end).unwrap();
    driver.copy_word(consumer, seen, Place::Device(made));
    assert!(driver.finishes(consumer));
    assert_eq!(driver.word(seen), 3);
    assert!(driver.milliseconds_between(start, end).unwrap() > 0.0);
}

#[test]
fn pinned_memory_is_read_late_and_pageable_memory_at_once() {
    let (mut driver, _findings) = driver();
    let (mut pageable, pinned) = (0u32, driver.pin(4).unwrap());
    for (source, expected) in [((&raw mut pageable).expose_provenance(), 0), (pinned, 9)] {
        let (stream, word) = driver.stream_and_word(0, 1);
        driver.copy_word(stream, word, Place::Host(source));
        // SAFETY: both sources are live words.
        unsafe { std::ptr::with_exposed_provenance_mut::<u32>(source).write(9) };
        assert!(driver.finishes(stream));
        assert_eq!(driver.word(word), expected);
    }
}

#[test]
fn a_use_after_a_free_is_a_finding_and_a_trap_is_not() {
    for (body, error, kinds) in
        [(INCREMENT, Error::ILLEGAL_ADDRESS, vec![Kind::OutOfBounds]), ("trap;", Error::LAUNCH_FAILED, vec![])]
    {
        let (mut driver, findings) = driver();
        let (stream, word) = driver.stream_and_word(0, 0);
        driver.free_in_stream(stream, word).unwrap();
        driver.run_on(stream, body, word, 1).unwrap();
        assert!(driver.finishes(stream));
        assert_eq!(findings.try_iter().collect::<Vec<_>>(), kinds);
        assert_eq!((driver.create_stream(), driver.health(1)), (Err(error), Ok(())));
    }
}

#[test]
fn a_launch_keeps_to_the_limits_of_its_card() {
    let (mut driver, _findings) = driver();
    let (stream, word) = driver.stream_and_word(0, 0);
    assert_eq!(driver.run_on(stream, INCREMENT, word, 1025), Err(Error::INVALID_VALUE));
    assert_eq!(driver.load_module(".version 9.0\n.target sm_120a\n"), Err(Error::NO_BINARY_FOR_GPU));
    assert_eq!(driver.allocate(0, CARDS[0].memory_bytes), Err(Error::OUT_OF_MEMORY));
}

#[test]
fn captured_work_runs_once_for_each_launch_of_its_graph() {
    let (mut driver, _findings) = driver();
    let (stream, word) = driver.stream_and_word(0, 0);
    driver.begin_capture(stream, true).unwrap();
    driver.run_on(stream, INCREMENT, word, 5).unwrap();
    let graph = driver.end_capture(stream).unwrap();
    let executable = driver.instantiate(graph).unwrap();
    (0..2).for_each(|_| driver.launch_graph(executable, stream).unwrap());
    assert!(driver.finishes(stream));
    assert_eq!(driver.word(word), 10);

    driver.begin_capture(stream, true).unwrap();
    assert_eq!(driver.stream_mark(stream).err(), Some(Error::CAPTURE_UNSUPPORTED));
    assert_eq!(driver.end_capture(stream), Err(Error::CAPTURE_INVALIDATED));
}

/// Each rank's communicator, stream and word.
fn ranks(driver: &mut Driver) -> [(Handle, Handle, u64); 2] {
    [0, 1].map(|card| {
        let (stream, word) = driver.stream_and_word(card, 10 + 10 * card as u32);
        (driver.join_group(1, 2, card).unwrap(), stream, word)
    })
}

fn call(driver: &mut Driver, (communicator, stream, word): (Handle, Handle, u64), exchange: Exchange) {
    let source = (!matches!(exchange, Exchange::Receive { .. })).then_some(word);
    let target = (!matches!(exchange, Exchange::Send { .. })).then_some(word);
    driver
        .call_collective(communicator, stream, Call { exchange, source, target, count: 1, element: Type::U32 })
        .unwrap();
}

#[test]
fn an_all_reduce_waits_for_every_rank_and_its_earlier_work() {
    let (mut driver, _findings) = driver();
    let ([first, second], mean) =
        (ranks(&mut driver), Exchange::AllReduce { reduction: Reduction::Add, averages: true });
    call(&mut driver, first, mean);
    assert!(!driver.finishes(first.1));
    driver.run_on(second.1, INCREMENT, second.2, 2).unwrap();
    call(&mut driver, second, mean);
    assert!(driver.finishes(first.1) && driver.finishes(second.1));
    assert_eq!([driver.word(first.2), driver.word(second.2)], [16, 16]);
}

#[test]
fn a_send_meets_its_receive_unless_both_ranks_send_first() {
    let (mut driver, findings) = driver();
    let [first, second] = ranks(&mut driver);
    call(&mut driver, first, Exchange::Send { to: 1 });
    call(&mut driver, second, Exchange::Receive { from: 0 });
    assert!(driver.finishes(second.1));
    assert_eq!((driver.word(second.2), findings.try_recv().ok()), (10, None));

    for (rank, peer) in [(first, 1), (second, 0)] {
        call(&mut driver, rank, Exchange::Send { to: peer });
        call(&mut driver, rank, Exchange::Receive { from: peer });
    }
    driver.finishes(first.1);
    assert_eq!(findings.try_recv(), Ok(Kind::Deadlock));
}
