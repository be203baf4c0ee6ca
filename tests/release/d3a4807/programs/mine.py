class FollowTheNoise:
    def propose(self, seen, signals):
        if noise := signals.get("noise_scale_groups"):
            return {"batch_groups": round(noise / 2), "message": "half of the noise scale"}
