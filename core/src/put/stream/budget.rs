//! Shares a process's descriptors out among its connections' data sockets.

/// With this many data sockets a process has flows enough, and a further connection gets one at most. It needs that
/// one, because threads work only on data sockets.
const ENOUGH_FLOWS: usize = 128;
/// A process may have this many data sockets, or one for every six ends if that is more.
const ALWAYS_ALLOWED: usize = 384;
const ENDS_PER_DATA_SOCKET: usize = 6;

/// How many of the data sockets that one end wants it may have, in a process with so many `ends` and `open` data
/// sockets.
pub fn data_sockets_allowed(wanted: usize, open: usize, ends: usize) -> usize {
    let first = usize::from(open < ALWAYS_ALLOWED.max(ends / ENDS_PER_DATA_SOCKET));
    wanted.min(ENOUGH_FLOWS.saturating_sub(open).max(first))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many ends get each number of data sockets from none to four, when all want four.
    fn shares(ends: usize) -> [usize; 5] {
        let (mut shares, mut open) = ([0; 5], 0);
        for _ in 0..ends {
            let allowed = data_sockets_allowed(4, open, ends);
            shares[allowed] += 1;
            open += allowed;
        }
        shares
    }

    #[test]
    fn late_connections_get_one_data_socket_while_descriptors_allow() {
        assert_eq!(shares(32), [0, 0, 0, 0, 32]);
        assert_eq!(shares(288), [0, 256, 0, 0, 32]);
        assert_eq!(shares(289), [1, 256, 0, 0, 32]);
        assert_eq!(shares(6000), [5096, 872, 0, 0, 32]);
        assert_eq!(data_sockets_allowed(0, 0, 1), 0);
    }
}
