import Forkback.Lemmas.Valid

/-! What one request does to commits and branches. -/

namespace Forkback.Repo
open History

variable {repo : Repo} {request : Request} {branch name : String} {id head : Nat}

/-- What each allowed request keeps, any list of them keeps. -/
theorem Valid.run_keeps (valid : repo.Valid) (holds : Repo → Prop) {requests : List Request}
    (initially : holds repo)
    (kept : ∀ now, now.Valid → ∀ request ∈ requests, holds now → holds (now.perform request)) :
    holds (repo.run requests) := by
  induction requests generalizing repo with
  | nil => exact initially
  | cons request _ ih =>
    exact ih (valid.perform request) (kept _ valid _ (by simp) initially) (by grind)

theorem Valid.within_perform (valid : repo.Valid) (noGc : ¬request.IsGc) :
    repo.history.Within (repo.perform request).history := by
  have effect := effect repo request
  generalize repo.perform request = after at *
  cases effect with
  | step | merge => exact valid.within_store
  | collect | forget => exact absurd trivial noGc
  | _ => exact fun _ _ stored => stored

/-- An id that was once given out never comes to name another commit. -/
theorem perform_old (old : id < repo.nextId) :
    id < (repo.perform request).nextId ∧ ((repo.perform request).has id →
      (repo.perform request).history id = repo.history id) := by
  have effect := effect repo request
  generalize repo.perform request = after at *
  cases effect <;> simp only [has, move, setHead, store, collect, forget] <;> grind

theorem Valid.replay_perform (valid : repo.Valid) (before : repo.has id)
    (still : (repo.perform request).has id) :
    (repo.perform request).history.replay id = repo.history.replay id := by
  cases request with
  | gc forget =>
    refine (replay_within (valid.perform _).closed ?_ still).symm
    cases forget
    · exact collect_within
    · exact collect_within (repo := repo.forget)
  | _ => exact replay_within valid.closed (valid.within_perform nofun) before

theorem head_of_spares (spares : request.Spares name) :
    (repo.perform request).head name = repo.head name := by
  have effect := effect repo request
  generalize repo.perform request = after at *
  cases effect with
  | nothing | collect | forget => rfl
  | undo | redo => exact spares.elim
  | _ => exact head_setHead.trans (if_neg spares)

theorem Valid.state_of_spares (valid : repo.Valid) (spares : request.Spares name) :
    (repo.perform request).state name = repo.state name := by
  have same := head_of_spares (repo := repo) spares
  rw [state, same, state]
  cases named : repo.head name with
  | none => rfl
  | some head =>
    simp [valid.replay_perform (valid.has_head named)
      ((valid.perform request).has_head (same.trans named))]

theorem Valid.state_store (valid : repo.Valid) (named : repo.head branch = some head)
    {event merged} :
    ((repo.store event head merged).setHead branch repo.nextId).state branch =
      (repo.history.replay head).fold event := by
  rw [state, head_setHead, if_pos rfl]
  exact congrArg some (valid.replay_store (valid.has_head named))

theorem Valid.messages_of_onlyAdds (valid : repo.Valid) (adds : request.OnlyAddsTo name)
    {before} (known : repo.state name = some before) :
    ∃ after, (repo.perform request).state name = some after ∧
      before.messages <+: after.messages := by
  by_cases spares : request.Spares name
  · exact ⟨before, (valid.state_of_spares spares).trans known, List.prefix_rfl⟩
  have effect := effect repo request
  generalize repo.perform request = after at *
  cases effect with
  | nothing => exact ⟨before, known, List.prefix_rfl⟩
  | step named | merge named =>
    obtain rfl := Decidable.not_not.mp spares
    simp only [state, named, Option.map_some, Option.some.injEq] at known
    exact ⟨_, valid.state_store named, known ▸ List.prefix_append ..⟩
  | _ => exact absurd adds spares

theorem head_undo_move {target} :
    ((repo.move branch target).perform .undo).head name = repo.head name := by
  show ((repo.move branch target).setHead branch (repo.head branch)).head name = _
  grind [head_setHead, head_move]

theorem mergeBase_comm (one other : Nat) : repo.mergeBase one other = repo.mergeBase other one := by
  simp only [mergeBase, Bool.and_comm]

theorem Valid.files_of_merge (valid : repo.Valid) {source} (named : repo.head branch = some head)
    (there : repo.has source)
    (disjoint : Disjoint (visible (repo.history.snapshot (repo.mergeBase head source)))
      (visible (repo.history.snapshot head)) (visible (repo.history.snapshot source))) :
    ∃ after, repo.attempt (.merge source branch) = some after ∧
      (after.state branch).map (·.files) = some (combine
        (visible (repo.history.snapshot (repo.mergeBase head source)))
        (visible (repo.history.snapshot head)) (visible (repo.history.snapshot source))) := by
  have recorded := valid.recorded _ (valid.has_head named)
  by_cases contained : repo.mergeBase head source = source
  · refine ⟨repo, by simp [attempt, named, there, merge, contained], ?_⟩
    simp only [state, named, Option.map_some, recorded, contained, Option.some.injEq]
    funext p
    grind [combine]
  · obtain ⟨layer, merged, shows⟩ := mergeLayer_of_disjoint disjoint
    refine ⟨(repo.store (.merged layer) head [source]).move branch repo.nextId,
      by simp [attempt, named, there, merge, contained, merged], ?_⟩
    rw [← shows, ← recorded]
    exact congrArg (Option.map State.files) (valid.state_store named)

end Forkback.Repo
