/// Tells how fast a text was written. `times` are the seconds from the start to each token, and there is at least one.
pub fn print_pace(times: &[f64]) {
    // The second token compiles the kernels of all later ones, so the rate is taken after it.
    match *times {
        [first, second, .., last] => {
            let rate = (times.len() - 2) as f64 / (last - second);
            eprintln!("first token after {first:.1} s, later ones at {rate:.1} a second");
        }
        _ => eprintln!("first token after {:.1} s", times[0]),
    }
}
