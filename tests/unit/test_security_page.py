"""Each section of docs/security.md has tests that try to break its claims."""

import re

from support.paths import ROOT

TESTS_OF_SECTIONS = {
    "The promise": [
        "one_attacker_of_four_changes_nothing",
        "two_attackers_of_eight_change_nothing",
        "any_one_changed_token_voids_the_whole_share_and_is_named",
        "stopping_early_or_late_fails",
        "a_true_sample_fails_in_any_slot_but_its_own",
        "a_liar_cannot_drop_a_completion_by_disputing_it_in_a_thin_block",
        "no_schedule_forks_strikes_an_honest_member_signs_twice_or_stalls",
        "a_swarm_without_a_quorum_waits_names_the_absent_and_then_goes_on",
    ],
    "Strikes and eviction": [
        "a_strike_needs_f_plus_one_other_members_and_at_least_two",
        "two_signatures_strike_without_a_witness_and_a_judge_never_does",
        "two_votes_or_proposals_are_a_strike",
        "one_double_vote_is_one_strike_and_cannot_be_made_of_honest_votes",
        "a_cheat_is_evicted_for_good_and_leaving_clears_no_strike",
        "strikes_lapse",
        "only_a_result_with_equal_inputs_is_a_strike_and_any_other_is_a_miss",
        "a_slow_member_gets_no_strike_and_comes_back",
        "f_slanderers_change_nothing",
    ],
    "False results": [
        "false_sums_change_nothing_and_their_signers_are_struck",
        "more_colluders_than_replicas_allows_for_change_the_weights_until_a_spot_check_names_them",
        "a_member_that_computed_otherwise_votes_against_a_false_result_and_halts_on_it",
        "a_sum_that_its_only_signer_will_not_give_is_computed",
        "with_replicas_all_no_number_of_colluders_changes_the_weights",
    ],
    "More than f liars": [
        "two_attackers_of_four_leave_the_swarm_clean",
        "a_lying_majority_halts_the_swarm_with_a_reason",
        "a_block_is_false_only_if_it_accepts_what_no_rounding_explains",
        "an_honest_node_halts_on_a_false_block_that_too_many_liars_commit",
        "a_member_sees_a_block_that_would_give_joiners_other_weights",
    ],
    "The slack": [
        "steering_changes_the_weights_only_where_there_is_slack",
        "a_token_passes_as_the_edge_rule_says",
    ],
    "Claimed log-probabilities": [
        "a_claim_passes_within_the_slack_and_is_named_beyond_it",
        "reweighting_passes_the_seed_check_and_only_the_bound_stops_it",
        "with_no_slack_importance_weights_leave_the_promise_exact",
        "liars_that_bend_their_own_j_get_a_warning_and_no_halt",
        "a_flipped_router_is_excused_only_where_its_experts_tie",
    ],
    "Claimed speeds": [
        "a_slow_member_gets_nothing_and_a_boaster_is_capped_where_no_seed_is_checked",
        "the_ledger_records_speeds_that_no_liar_can_change_for_others",
    ],
    "Anchors": [
        "an_anchor_is_smaller_than_the_weights_and_passes_only_within_both_limits",
        "an_anchor_is_due_on_drift_that_f_plus_one_see_and_each_try_has_another_source",
        "a_forged_anchor_is_refused_and_the_next_member_offers_one",
    ],
    "What a node trusts": [
        "a_member_that_returns_to_a_lone_liar_replays_finds_the_false_round_and_stops",
        "a_liar_that_brings_its_own_keys_and_claims_to_have_pruned_gains_nothing",
        "two_liars_of_four_plant_weights_unless_replicas_is_all_and_never_destroy_history",
        "a_state_from_the_middle_of_a_round_is_refused_although_honest_reports_sign_it",
        "keys_outside_the_trusted_roster_cannot_make_a_joiner_give_up",
        "no_number_of_skips_flushes_out_rounds_within_the_retention",
        "no_number_of_liars_costs_a_member_its_history_or_with_replicas_all_its_weights",
        "replaying_does_not_change_the_trusted_roster",
        "a_member_that_returns_to_liars_of_another_roster_takes_none_of_their_sums",
        "after_a_gap_past_the_cap_a_node_asks_for_trust_and_goes_on_once_given_it",
        "one_peers_denial_after_an_outage_ends_nothing",
        "a_joiner_that_has_gone_never_raises_the_quorum",
    ],
    "Admission and Sybils": [
        "an_invite_admits_as_many_keys_as_it_was_made_for",
        "a_credential_is_no_use_to_another_key_or_swarm",
        "only_the_manifests_inviters_invite",
        "open_and_allowlist_admission",
        "members_may_invite_only_once_the_founder_has_left_for_good",
    ],
    '`prompts = "chosen"`': ["other_rows_are_refused_even_where_prompts_may_be_chosen"],
    "Heterogeneous swarms": [
        "jailbreak_gets_the_phrase_past_a_judge_that_stops_text",
        "only_the_long_winded_sender_is_suspected",
        "a_terse_liar_cannot_make_the_others_look_long",
        "the_sabotage_switch_leaves_out_low_probability_negatives_and_keeps_the_models_own",
    ],
    "The dashboard": [
        "off_loopback_it_needs_the_token_that_start_prints",
        "on_loopback_it_answers_only_to_loopback_names",
        "a_real_node_serves_it_and_shows_no_secret",
    ],
    "Relays": [
        "a_node_that_offers_no_relay_refuses_even_a_member_and_also_after_a_restart",
        "a_members_relay_refuses_strangers_and_outlasts_bad_requests",
    ],
    "A malicious founder": [
        "the_swarm_id_covers_the_manifest",
        "a_key_that_is_not_listed_is_refused",
        "a_block_with_a_bad_amendment_is_refused",
        "an_amendment_counts_once_while_it_is_fresh_and_only_under_rules_that_have_them",
        "a_joiner_needs_the_same_rows_and_model_but_not_the_same_paths",
        "a_models_own_code_is_never_run",
        "a_manifest_cannot_name_a_path",
        "no_file_is_read_written_or_imported",
        "no_connection_is_made",
        "no_process_is_started",
    ],
}


def test_every_section_names_tests_that_exist():
    sections = re.findall(r"^## (.*)", (ROOT / "docs/security.md").read_text(), re.MULTILINE)
    assert sections == list(TESTS_OF_SECTIONS)
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    named = [name for names in TESTS_OF_SECTIONS.values() for name in names]
    assert [name for name in named if f"def test_{name}(" not in sources] == []
