from towline.compat._alias import stand_in

stand_in(__name__)
